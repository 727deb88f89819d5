"""Reads or sends many datagrams in one system call, with Linux's recvmmsg(2) and sendmmsg(2).

Python's socket module has neither, so this calls the C library through ctypes. Reads go into one block of
memory for each thread, which all the thread's sockets share. It has four arrays, with one slot in each for a
datagram: its `mmsghdr`, its `iovec`, its address and control messages, and its data.
"""

import ctypes
import errno
import mmap
import struct
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, Final

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime import linux
from pubsub_udp.transport.node import Path
from pubsub_udp.wire.header import SAFE_DATAGRAM

Read = tuple[bytes, int, Path, float]  # the data, its segment size, its path, and when it arrived

READ_SIZE: Final = 65_535
READS_PER_BURST: Final = 64
BYTES_PER_BURST: Final = 1536 << 10
MAX_JOINED: Final = 64
STAMP_LEAD: Final = 0.02  # The kernel may date a datagram this long before the socket shows it.
SLOTS: Final = 24  # One call reads so many. With UDP_GRO they can hold BYTES_PER_BURST.

# The address and its size, the iovecs and their count, the control messages and their size, the flags, and
# after the padding of the `msghdr` the size of the data.
_HEADER: Final = struct.Struct("@PIPNPNi0PI0P")
# This reads only the three sizes, and skips the pointers and the count.
_SIZES: Final = struct.Struct("@{0}xI0P{0}x{0}x{0}xN4x0PI".format(struct.calcsize("P")))
_unpack_sizes: Final[Callable[[mmap.mmap, int], tuple[int, int, int]]] = _SIZES.unpack_from
_IOVEC: Final = struct.Struct("@PN")
_HEADER_SIZE: Final = _HEADER.size
_ADDRESS_SPACE: Final = 32
_DETAILS_SIZE: Final = _ADDRESS_SPACE + 160  # Three control messages follow the address at most.
_DATA_SIZE: Final = READ_SIZE + 1601  # With a multiple of the page size, all slots would share cache lines.
_IOVECS_AT: Final = SLOTS * _HEADER_SIZE
_DETAILS_AT: Final = _IOVECS_AT + SLOTS * _IOVEC.size
_DATA_AT: Final = _DETAILS_AT + SLOTS * _DETAILS_SIZE

_of_thread: Final = threading.local()


@cache
def _libc() -> Any:
    # These calls never block, so PyDLL keeps the GIL, which a busy thread would be slow to give back.
    return ctypes.PyDLL(None, use_errno=True)


class _Memory:
    """A page takes up memory only once the kernel has written to it."""

    def __init__(self) -> None:
        self.block = mmap.mmap(-1, _DATA_AT + SLOTS * _DATA_SIZE, mmap.MAP_PRIVATE)
        start = self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.block))
        self.pointer = ctypes.c_void_p(start)
        headers, iovecs = b"", b""
        for slot in range(SLOTS):
            details, iovec = start + _DETAILS_AT + slot * _DETAILS_SIZE, start + _IOVECS_AT + len(iovecs)
            control, space = details + _ADDRESS_SPACE, _DETAILS_SIZE - _ADDRESS_SPACE
            headers += _HEADER.pack(details, _ADDRESS_SPACE, iovec, 1, control, space, 0, 0)
            iovecs += _IOVEC.pack(start + _DATA_AT + slot * _DATA_SIZE, READ_SIZE)
        self._empty_headers = headers
        self.block[:_DETAILS_AT] = headers + iovecs
        self.used_slots = 0

    def clear(self) -> None:
        """Ready the used slots for the next read.

        A header gives the size of each buffer, which the kernel overwrites with the size that it has used. It
        skips the padding of control messages, where old bytes would make equal messages differ.
        """
        if count := self.used_slots:
            self.block[: count * _HEADER_SIZE] = self._empty_headers[: count * _HEADER_SIZE]
            self.block[_DETAILS_AT : _DETAILS_AT + count * _DETAILS_SIZE] = b"\0" * (count * _DETAILS_SIZE)
            self.used_slots = 0


class BurstReader:
    """Reads one socket, on the thread that has made it.

    It joins full datagrams of one size and one sender, as UDP_GRO does where the device has that.
    """

    def __init__(self, descriptor: int) -> None:
        if not hasattr(_of_thread, "memory"):
            _of_thread.memory = _Memory()
        self._memory: _Memory = _of_thread.memory
        self._descriptor = descriptor
        self._receive = _libc().recvmmsg
        self._empty_at: float = monotonic()
        self._parts: list[bytes] = []  # the datagrams that are being joined
        self._address = self._control = self._time = b""  # theirs; the time is that of the last
        self._path, self._segment_size = Path(()), 0  # what their address and control messages say
        self._joinable = 0  # the largest datagram that can still join them

    def read_into(self, reads: list[Read]) -> bool:
        """Append what has arrived, up to a bound. Return False if the socket has reported an error."""
        memory, budget, count = self._memory, BYTES_PER_BURST, SLOTS
        while count == SLOTS and budget > 0 and len(reads) < READS_PER_BURST:
            memory.clear()
            memory.used_slots = SLOTS  # This stands if Ctrl-C comes before the count is known.
            count = self._receive(self._descriptor, memory.pointer, SLOTS, 0, None)
            memory.used_slots = max(count, 0)
            if count > 0:
                budget -= self._take(count, reads)
        has_failed = count < 0 and ctypes.get_errno() != errno.EAGAIN
        self._finish(reads)
        if count < SLOTS and not has_failed:
            self._empty_at = monotonic() - STAMP_LEAD
        return not has_failed

    def prepare(self) -> None:
        """Do now what the next read would have to do first, so that it does not delay a message."""
        self._memory.clear()

    def _take(self, count: int, reads: list[Read]) -> int:
        """Copy the datagrams out of the slots, and return their size."""
        block, total, start = self._memory.block, 0, 0
        details: bytes = block[_DETAILS_AT : _DETAILS_AT + count * _DETAILS_SIZE]
        for slot in range(count):
            address_size, control_size, size = _unpack_sizes(block, slot * _HEADER_SIZE)
            address, control_at = details[start : start + address_size], start + _ADDRESS_SPACE
            stamp, control = linux.split_time(details[control_at : control_at + control_size])
            if not (0 < size <= self._joinable and address == self._address and control == self._control):
                self._finish(reads)
                self._address, self._control = address, control
                self._path, self._segment_size = linux.read_origin(address, control)
                self._joinable = size if size >= SAFE_DATAGRAM and not self._segment_size else 0
            data_at = _DATA_AT + slot * _DATA_SIZE
            self._parts.append(block[data_at : data_at + size])
            self._time = stamp
            if size < self._joinable or len(self._parts) == MAX_JOINED:
                self._joinable = 0
            total, start = total + size, start + _DETAILS_SIZE
        return total

    def _finish(self, reads: list[Read]) -> None:
        """Append the datagrams that are being joined as one read."""
        parts = self._parts
        if not parts:
            return
        self._parts, self._joinable = [], 0
        # Read the wall clock first, so that preemption between the two dates the arrival late and never
        # early.
        waited: float = time.time() - linux.read_time(self._time)
        now: float = monotonic()
        # A longer wait than since the socket was last empty can only be a step of the wall clock.
        arrived = now - waited if 0 < waited <= now - self._empty_at else now
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        reads.append((data, self._segment_size or len(parts[0]), self._path, arrived))


def send_segments(descriptor: int, family: int, data: bytes, segment_size: int, path: Path) -> int:
    """Send each segment of the data as a datagram. Return how many bytes have left before any failure.

    The headers and all that they point to lie in one buffer, which the call itself keeps alive.
    """
    address, control = linux.write_address(family, path.remote), linux.packed_control(path.local)
    count = -(-len(data) // segment_size)
    buffer = ctypes.create_string_buffer(count * (_HEADER_SIZE + _IOVEC.size) + _DETAILS_SIZE + len(data))
    iovecs_at = ctypes.addressof(buffer) + count * _HEADER_SIZE
    address_at = iovecs_at + count * _IOVEC.size
    control_at, data_at = address_at + _ADDRESS_SPACE, address_at + _DETAILS_SIZE
    headers = [
        _HEADER.pack(address_at, len(address), iovec, 1, control_at, len(control), 0, 0)
        for iovec in range(iovecs_at, address_at, _IOVEC.size)
    ]
    iovecs = [
        _IOVEC.pack(data_at + start, min(segment_size, len(data) - start))
        for start in range(0, len(data), segment_size)
    ]
    details = (address.ljust(_ADDRESS_SPACE) + control).ljust(_DETAILS_SIZE)
    buffer.raw = b"".join([*headers, *iovecs, details, data])
    sent: int = _libc().sendmmsg(descriptor, buffer, count, 0)
    return min(len(data), max(sent, 0) * segment_size)
