"""`UdpSocket` never blocks. It reads in bursts and, where the kernel can, sends in bursts too.

Python's cost is per call, so one read or send carries many datagrams of one size, by UDP_GRO and UDP_SEGMENT.
Where those are not to be had, `mmsg.py` still saves the system calls.
A send that finds the buffer full is queued, and is retried before any later one. Each event loop adds its own
way to wait for the socket, in its `ports.py`.
"""

import errno
import select
import socket
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Final, final

from mypy_extensions import mypyc_attr

from pubsub_udp.arguments import Unchecked
from pubsub_udp.clock import monotonic, monotonic_ns
from pubsub_udp.errors import AddressUnavailable, InvalidArgument
from pubsub_udp.runtime import linux
from pubsub_udp.runtime.addresses import is_ipv6, is_wildcard, note_interfaces
from pubsub_udp.runtime.mmsg import READ_SIZE, READS_PER_BURST, BurstReader, Read, send_segments
from pubsub_udp.runtime.offload import OffloadRefusals
from pubsub_udp.runtime.recorder import Recorder
from pubsub_udp.runtime.socket_errors import explain_icmp_error, explain_send_error
from pubsub_udp.transport.node import (
    Address,
    Path,
    SendError,
    Transmit,
    format_address,
    is_link_local,
    scope_of,
)
from pubsub_udp.wire.datagram import segments

SOCKET_BUFFER: Final = 4 << 20  # The kernel may grant less.
BUFFER_PER_DATAGRAM: Final = 2304  # what Linux charges for a full datagram
MAX_UNSENT: Final = 4096

Refusal = bytes | SendError  # the start of a datagram that met a closed port, or another failure

_BUFFER_FULL: Final = (errno.EAGAIN, errno.EWOULDBLOCK)
_NO_SEGMENTATION: Final = (errno.EIO, errno.EINVAL, errno.EMSGSIZE)
_CURES: Final = {
    errno.EADDRINUSE: "the port is in use; stop what uses it, or choose another",
    errno.EADDRNOTAVAIL: "this machine has no such address; choose one of its own",
    errno.EACCES: "permission denied; choose a port above 1023",
}


@mypyc_attr(allow_interpreted_subclasses=True)
class UdpSocket:
    def __init__(
        self, address: Address, receive_buffer: Unchecked = SOCKET_BUFFER, offload: object = True
    ) -> None:
        check_receive_buffer(receive_buffer)
        self._socket = bind_socket(address)
        self.address: Address = self._socket.getsockname()
        self.recorder: Recorder | None = None
        self._refused: list[Refusal] = []
        self._unsent: deque[Transmit] = deque(maxlen=MAX_UNSENT)  # waiting for room in the send buffer
        self._can_segment = False
        self._offload_refusals = OffloadRefusals()
        self._woke = False
        self._reader = BurstReader(self._socket.fileno()) if linux.AVAILABLE else None
        linux.try_option(self._socket, socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        linux.try_option(self._socket, socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER)
        if is_ipv6(address):
            note_interfaces()
        if linux.AVAILABLE:
            linux.configure(self._socket, report_local_address=is_wildcard(address))
            linux.keep_heap_warm()
            if offload:
                self._can_segment = linux.try_option(self._socket, socket.IPPROTO_UDP, linux.UDP_SEGMENT, 0)
                linux.try_option(self._socket, socket.IPPROTO_UDP, linux.UDP_GRO, 1)

    @property
    def window(self) -> int:
        """Return how many datagrams a peer may have in flight.

        Linux frees a quarter of the buffer only lazily.
        """
        granted = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        return max(1, granted * 3 // 4 // BUFFER_PER_DATAGRAM)

    @property
    def needs_retry(self) -> bool:
        return bool(self._unsent or self._refused)

    @final
    def take_refused(self) -> list[Refusal]:
        refused, self._refused = self._refused, []
        return refused

    def block_until_readable(self, timeout: float) -> bool:
        self._woke = bool(select.select([self._socket.fileno()], [], [], timeout)[0])
        return self._woke

    def block_until_either_readable(self, other: int, timeout: float) -> tuple[bool, bool]:
        """Wait for another file descriptor too. Return whether the socket is readable, and the other."""
        readable = select.select([self._socket.fileno(), other], [], [], timeout)[0]
        self._woke = self._socket.fileno() in readable
        return self._woke, other in readable

    @final
    def read_burst(self) -> list[Read]:
        """Return what has arrived, up to a bound, so that a flood cannot starve timers and ACKs."""
        reads: list[Read] = []
        for _ in range(READS_PER_BURST):
            if self._reader.read_into(reads) if self._reader else _read_one_by_one(self._socket, reads):
                break
            self._drain_errors()
        if self._woke and not reads:  # An error, not a datagram, made the socket ready.
            self._drain_errors()
        self._woke = False
        if self.recorder:
            for data, segment_size, path, _ in reads:
                self.recorder.record(data, segment_size, path, self.address, None)
        return reads

    @final
    def send(self, transmits: Iterable[Transmit]) -> None:
        if self._unsent:
            transmits, self._unsent = chain(self._unsent, transmits), deque(maxlen=MAX_UNSENT)
        for transmit in transmits:
            self._send(transmit)
        if self._reader:
            self._reader.prepare()
        if self.recorder:
            self.recorder.flush()

    def close(self) -> None:
        self._reader = None  # Its descriptor may soon be another socket's.
        self._socket.close()

    @final
    def _send(self, transmit: Transmit) -> None:
        data, segment_size, path = transmit
        is_several = len(data) > segment_size
        if self._unsent:
            self._unsent.append(transmit)
            return
        if not is_several or (
            self._can_segment and not self._offload_refusals.holds(path.remote, segment_size, monotonic())
        ):
            error = self._write(data, segment_size if is_several else 0, path)
            if error and error in _BUFFER_FULL:
                self._unsent.append(transmit)
            # Any other failure is a loss like one on the path, and is recovered the same way.
            if not is_several or error not in _NO_SEGMENTATION:
                return
            self._offload_refusals.add(path.remote, segment_size, monotonic())
        if rest := data[self._write_segments(data, segment_size, path) :]:
            for datagram in segments(rest, segment_size):  # These sends find out what has failed.
                self._send(Transmit.single(datagram, path))

    def _write_segments(self, data: bytes, segment_size: int, path: Path) -> int:
        """Send the segments without the kernel's offload, and return how many bytes have left."""
        if not self._reader:
            return 0
        sent_ns = monotonic_ns()
        size = send_segments(self._socket.fileno(), self._socket.family, data, segment_size, path)
        if size < len(data):
            self._drain_errors()
        if size and self.recorder:
            self.recorder.record(data[:size], segment_size, path, self.address, sent_ns)
        return size

    @final
    def _write(self, data: bytes, segment_size: int, path: Path) -> int:
        """Make one send, and return its error number, or 0."""
        failure = mtu = 0
        # The first failure may be an ICMP error about an earlier datagram, to any peer.
        for _ in range(2):
            sent_ns = monotonic_ns() if self.recorder else 0
            try:
                if segment_size or path.local:
                    self._socket.sendmsg(
                        [data], linux.write_control(segment_size, path.local), 0, path.remote
                    )
                else:
                    self._socket.sendto(data, path.remote)
            except OSError as error:
                failure, mtu = error.errno or errno.EIO, self._drain_errors()
                continue
            if self.recorder:
                self.recorder.record(data, segment_size or len(data), path, self.address, sent_ns)
            return 0
        is_sent_again = failure in _BUFFER_FULL or (segment_size and failure in _NO_SEGMENTATION)
        # A closed port is never this send's own failure, and the error queue has reported it.
        if not is_sent_again and failure != errno.ECONNREFUSED:
            self._report(explain_send_error(failure, path.remote, self.address, len(data), mtu))
        return failure

    def _drain_errors(self) -> int:
        """Report the ICMP errors that have come. Return the MTU if the last send exceeded it, or 0."""
        self._woke, mtu = False, 0
        for error in linux.drain_errors(self._socket) if linux.AVAILABLE else ():
            if error.number == errno.ECONNREFUSED:
                self._refused.append(error.start_of_datagram)
            elif error.reporter:
                self._report(explain_icmp_error(error))
            elif error.number == errno.EMSGSIZE:
                mtu = error.mtu
        return mtu

    def _report(self, error: SendError | None) -> None:
        # A whole burst fails in the same way, and is reported once.
        if error and error not in self._refused[-1:]:
            self._refused.append(error)


def _read_one_by_one(sock: socket.socket, reads: list[Read]) -> bool:
    """Do what `BurstReader.read_into` does, with only the calls that every system has."""
    try:
        while len(reads) < READS_PER_BURST:
            data, remote = sock.recvfrom(READ_SIZE)
            reads.append((data, len(data), Path(remote), monotonic()))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True


def check_receive_buffer(size: object) -> None:
    if type(size) is not int or not 0 < size <= 1 << 30:
        raise InvalidArgument(f"receive_buffer must be 1 byte to 1 GiB, not {size!r}")


def unusable(address: Address, error: OSError) -> AddressUnavailable:
    cure = _CURES.get(error.errno or 0, error.strerror)
    if is_link_local(address[0]) and not scope_of(address):
        cure = f"a link-local address needs its network interface, as in [{address[0]}%eth0]"
    return AddressUnavailable(f"cannot use {format_address(address)}: {cure}")


def bind_socket(address: Address, backlog: int | None = None) -> socket.socket:
    """Return a non-blocking socket at the address: for UDP, or with a `backlog` one that listens for TCP."""
    sock = None
    try:
        kind = socket.SOCK_DGRAM if backlog is None else socket.SOCK_STREAM
        sock = socket.socket(socket.AF_INET6 if is_ipv6(address) else socket.AF_INET, kind)
        if backlog is not None:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_ipv6(address):
            linux.try_option(sock, socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(address)
        if backlog is not None:
            sock.listen(backlog)
    except OSError as error:
        if sock:
            sock.close()
        raise unusable(address, error) from None
    sock.setblocking(False)
    return sock
