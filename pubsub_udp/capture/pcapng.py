"""A pcapng file is made of blocks. Section headers and interface descriptions say how to read the rest."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

import numpy as np

from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.capture.frames import CHUNK_SIZE, MAX_FRAME, NO_LINK_TYPE, NO_TIME, DamagedRecord, Frames, Run
from pubsub_udp.capture.interfaces import Interface
from pubsub_udp.capture.storage import Source
from pubsub_udp.errors import CaptureError

MAGIC: Final = b"\x0a\x0d\x0d\x0a"

_SECTION: Final = int.from_bytes(MAGIC)  # the same in both byte orders
_INTERFACE: Final = 1
_OBSOLETE_PACKET: Final = 2
_SIMPLE_PACKET: Final = 3
_ENHANCED_PACKET: Final = 6

_BYTE_ORDERS: Final = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_MAJOR_VERSION: Final = 1
_HEADER: Final = 8  # type and length
_TRAILER: Final = 4  # the length again
_MIN_BLOCK: Final = _HEADER + _TRAILER
_MAX_BLOCK: Final = 16 << 20  # libpcap's limit
_MIN_SIZES: Final = {_SECTION: 28, _INTERFACE: 20}
_PACKET_DATA: Final = 28  # where the frame starts in its block
_SIMPLE_PACKET_DATA: Final = 12
_PREAMBLE: Final = 1 << 16  # where to look for the interfaces that a file starts with
_GUESS_DEPTH: Final = 3  # blocks that must follow one another for a guess


@dataclass(frozen=True)
class Pcapng:
    byte_order: str = "<"
    interfaces: tuple[Interface, ...] = ()
    section_offset: int = field(default=-1, compare=False)
    first_record: int = field(default=0, compare=False)

    @classmethod
    def open(cls, source: Source) -> "Pcapng":
        """Read up to the first packet, since the interfaces found there nearly always serve all the file."""
        data, size = source.read(0, _PREAMBLE)
        if size < _MIN_SIZES[_SECTION]:
            raise CaptureError("the file ends inside its pcapng header")
        chunk = _Chunk(cls(), data, size, 0)
        while chunk.position < size and chunk.is_at_description() and chunk.read_description():
            pass
        if chunk.damage and not chunk.position:
            raise chunk.damage
        return replace(chunk.format, first_record=chunk.position)

    def guess_record(self, source: Source, start: int, end: int) -> "tuple[int, Pcapng] | None":
        start += -start % 4
        data, size = source.read(start, (_GUESS_DEPTH + 1) * MAX_FRAME)
        candidates = np.arange(0, min(end - start, 2 * MAX_FRAME, size - _MIN_BLOCK + 1), 4)
        guesses = [
            (start + int(position), byte_order)
            for byte_order in _BYTE_ORDERS.values()
            for position in _chained_blocks(data, size, candidates, byte_order)[:1]
        ]
        if not guesses:
            return None
        offset, byte_order = min(guesses)
        return offset, replace(self, byte_order=byte_order)

    def frames(self, source: Source, start: int, end: int) -> Iterator[Frames]:
        current, needed = self, 0
        while start < end:
            span = min(end - start, CHUNK_SIZE)
            wanted = max(span + MAX_FRAME, needed)
            data, size = source.read(start, wanted)
            if not size:
                return
            chunk = _Chunk(current, data, size, start)
            packets = chunk.read(min(span, size))
            current, needed = chunk.format, chunk.needed
            if chunk.position:
                yield Frames(data, start, start + chunk.position, current, *packets)
            start += chunk.position
            if chunk.damage:
                raise chunk.damage
            if needed and size < wanted:
                raise DamagedRecord.cut_off(start)

    def advanced(self, before: "Pcapng", after: "Pcapng") -> "Pcapng":
        if after.section_offset != before.section_offset:
            return after
        return replace(self, interfaces=self.interfaces + after.interfaces[len(before.interfaces) :])


def _chained_blocks(data: Column, size: int, candidates: Column, byte_order: str) -> Column:
    positions = candidates
    for _ in range(_GUESS_DEPTH):
        # The next section may have the other byte order, so a chain ends there.
        at_a_section = (positions > candidates) & (gather(data, positions, "u4") == _SECTION)
        at_the_end = at_a_section | (positions + _MIN_BLOCK > size)
        length = integers(data, positions + 4, byte_order + "u4")
        fits = ~at_the_end & _is_block_length(length) & (positions + length <= size)
        following = np.where(fits, positions + length, positions)
        plausible = at_the_end | fits & (integers(data, following - _TRAILER, byte_order + "u4") == length)
        candidates, positions = candidates[plausible], following[plausible]
    return candidates


def _is_block_length(length: Column) -> Column:
    sound: Column = (length >= _MIN_BLOCK) & (length <= _MAX_BLOCK) & (length & 3 == 0)
    return sound


class _Chunk:
    """This follows the blocks in a buffer, up to one that is damaged or not all there."""

    def __init__(self, format: Pcapng, data: Column, size: int, offset: int) -> None:
        self._data, self._size, self._offset = data, size, offset
        self.format = format
        self.position = 0
        self.damage: DamagedRecord | None = None
        self.needed = 0  # the size of the block at `position`, if the buffer ends inside it

    def read(self, limit: int) -> Run:
        runs = []
        while self.position < limit and not (self.damage or self.needed):
            if self.is_at_description():
                self.read_description()
            else:
                runs.append(self._read_run(limit))
        return Run.joined(runs)

    def is_at_description(self) -> bool:
        return self._word(self.position, self.format.byte_order) in _MIN_SIZES

    def read_description(self) -> bool:
        """Take in a section header or an interface, unless it is damaged or not all there."""
        byte_order = self.format.byte_order
        kind = self._word(self.position, byte_order)
        body_start = self.position + _HEADER
        if kind == _SECTION and self.position + _MIN_BLOCK <= self._size:
            byte_order = _BYTE_ORDERS.get(self._data[body_start : body_start + 4].tobytes(), "")
            if not byte_order:
                return self._refuse("is a section header without a byte order")
        if not self._check_block(byte_order, _MIN_SIZES[kind]):
            return False
        end = self.position + self._word(self.position + 4, byte_order)
        body = self._data[body_start : end - _TRAILER].tobytes()
        if kind == _INTERFACE:
            interfaces = (*self.format.interfaces, Interface.parse(body, byte_order))
            self.format = replace(self.format, interfaces=interfaces)
        elif (version := struct.unpack_from(byte_order + "4xH", body)[0]) == _MAJOR_VERSION:
            self.format = Pcapng(byte_order, (), self._offset + self.position)
        else:
            return self._refuse(f"starts a section of pcapng version {version}, which is not supported")
        self.position = end
        return True

    def _read_run(self, limit: int) -> Run:
        """Read the packets up to the next description."""
        cell = self.format.byte_order + "u4"
        blocks = self._walk(limit)
        names = ("kind", "length", "interface", "time_high", "time_low", "captured")
        heads = gather(self._data, blocks, [(name, cell) for name in names])
        kind, length = heads["kind"].astype(np.int64), heads["length"].astype(np.int64)
        ends = blocks + length
        is_simple = kind == _SIMPLE_PACKET
        is_packet = is_simple | (kind == _ENHANCED_PACKET) | (kind == _OBSOLETE_PACKET)
        start = blocks + np.where(is_simple, _SIMPLE_PACKET_DATA, _PACKET_DATA)
        end = start + heads["captured"]
        end[is_simple] = start[is_simple] + self._simple_sizes(heads[is_simple])

        trailer = integers(self._data, np.minimum(ends, self._size) - _TRAILER, cell)
        whole = _is_block_length(length) & (ends <= self._size) & (trailer == length)
        faulty = np.flatnonzero(~whole | is_packet & (end > ends - _TRAILER))
        self.position = int(blocks[faulty[0]] if len(faulty) else ends[-1])
        if len(faulty) and self._check_block(self.format.byte_order, _MIN_BLOCK):
            self._refuse(f"claims {end[faulty[0]] - start[faulty[0]]} bytes, more than its block holds")

        rows = np.flatnonzero(is_packet & (blocks < self.position))
        return Run(start[rows], end[rows], *self._times_and_link_types(heads.take(rows)))

    def _walk(self, limit: int) -> Column:
        """Follow the blocks one by one, since each one's position depends on the last.

        This is the only work that Python does for each frame.
        """
        head_at = struct.Struct(self.format.byte_order + "II").unpack_from
        buffer, position = self._data.data, self.position
        blocks: list[int] = []
        while position < limit:
            kind, length = head_at(buffer, position)
            if kind in _MIN_SIZES:
                break
            blocks.append(position)
            if length < _MIN_BLOCK:
                break
            position += length
        return np.array(blocks, np.int64)

    def _simple_sizes(self, heads: Column) -> Column:
        """A simple packet states only its size on the wire, in the place of the others' interface."""
        snap_length = self.format.interfaces[0].snap_length if self.format.interfaces else 0
        room = np.maximum(heads["length"].astype(np.int64) - _SIMPLE_PACKET_DATA - _TRAILER, 0)
        sizes: Column = np.minimum(np.minimum(heads["interface"], room), snap_length or _MAX_BLOCK)
        return sizes

    def _times_and_link_types(self, heads: Column) -> tuple[Column, Column]:
        numbers = heads["interface"].astype(np.int64)
        # The obsolete block has a 16-bit interface, and then a count of drops.
        obsolete = heads["kind"] == _OBSOLETE_PACKET
        numbers[obsolete] = numbers[obsolete] >> (16 if self.format.byte_order == ">" else 0) & 0xFFFF
        is_simple = heads["kind"] == _SIMPLE_PACKET
        numbers[is_simple] = 0
        ticks = heads["time_high"].astype(np.uint64) << 32 | heads["time_low"]
        ticks[is_simple] = 0

        time_ns, link_type = np.full(len(heads), NO_TIME), np.full(len(heads), NO_LINK_TYPE)
        for number in np.flatnonzero(np.bincount(numbers[numbers < len(self.format.interfaces)])):
            interface, rows = self.format.interfaces[number], numbers == number
            time_ns[rows] = interface.times_ns(ticks[rows])
            link_type[rows] = interface.link_type
        time_ns[is_simple] = NO_TIME
        return time_ns, link_type

    def _check_block(self, byte_order: str, min_size: int) -> bool:
        length = self._word(self.position + 4, byte_order)
        if self.position + _MIN_BLOCK > self._size:
            self.needed = _MIN_BLOCK
        elif not min_size <= length <= _MAX_BLOCK or length % 4:
            self._refuse(f"claims {length} bytes")
        elif self.position + length > self._size:
            self.needed = length
        elif self._word(self.position + length - _TRAILER, byte_order) != length:
            self._refuse("does not end with the length that it starts with")
        return not (self.damage or self.needed)

    def _refuse(self, fault: str) -> bool:
        self.damage = DamagedRecord.at(self._offset + self.position, fault)
        return False

    def _word(self, position: int, byte_order: str) -> int:
        return int(struct.unpack_from(byte_order + "I", self._data.data, position)[0])
