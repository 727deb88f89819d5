"""A pcap file has a header, and then records that only their lengths hold together.

Files that were joined with `cat` have further file headers between their records.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

import numpy as np

from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.capture.frames import CHUNK_SIZE, MAX_FRAME, SECOND_NS, DamagedRecord, Frames, Run
from pubsub_udp.capture.link import LINK_LAYERS
from pubsub_udp.capture.protocols import link_name
from pubsub_udp.capture.storage import Source
from pubsub_udp.errors import CaptureError

# Each magic number gives the byte order, and the nanoseconds in a timestamp's unit.
MAGICS: Final = {
    b"\xd4\xc3\xb2\xa1": ("<", 1000),
    b"\xa1\xb2\xc3\xd4": (">", 1000),
    b"\x4d\x3c\xb2\xa1": ("<", 1),
    b"\xa1\xb2\x3c\x4d": (">", 1),
}

_FILE_HEADER: Final = 24
_RECORD_HEADER: Final = 16
_MAX_RECORD: Final = _RECORD_HEADER + MAX_FRAME
_LINK_TYPE_MASK: Final = 0xFFFF  # The upper bits describe the frame check sequence.
_RESERVED_BITS: Final = 0x0BFF_0000
_MAJOR_VERSION: Final = 2
# A magic number alone is also a time in some second after 2055, so the version must follow it.
_HEADER_STARTS: Final = {
    magic + struct.pack(byte_order + "HH", _MAJOR_VERSION, minor)
    for magic, (byte_order, _) in MAGICS.items()
    for minor in range(5)
}
_MAGIC_WORDS: Final = [int.from_bytes(magic) for magic in MAGICS]  # The set is the same in both byte orders.
_MIN_WINDOW: Final = 1 << 12
_SEARCHED_AT_ONCE: Final = 1 << 17  # bytes, which stay in the processor's cache
_GUESS_DEPTH: Final = 4  # records that must follow one another for a guess
_GUESS_SECONDS: Final = 86_400  # and how far apart they may be


@dataclass(frozen=True)
class Pcap:
    byte_order: str
    tick_ns: int
    link_type: int
    first_record: int = field(default=_FILE_HEADER, compare=False)  # It follows the latest file header.

    @classmethod
    def open(cls, source: Source) -> "Pcap":
        data, size = source.read(0, _FILE_HEADER)
        if size < _FILE_HEADER:
            raise CaptureError("the file ends inside its pcap header")
        format = cls.parse(data, 0)
        if format.link_type not in LINK_LAYERS:
            raise CaptureError(f"{link_name(format.link_type)} is not supported")
        return format

    @classmethod
    def parse(cls, header: Column, offset: int) -> "Pcap":
        byte_order, tick_ns = MAGICS[header[:4].tobytes()]
        version, link_field = struct.unpack_from(byte_order + "4xH14xI", header.data)
        if version != _MAJOR_VERSION:
            raise CaptureError(f"pcap version {version} is not supported")
        if link_field & _RESERVED_BITS:
            raise CaptureError("its pcap header is damaged: reserved bits of the link type are set")
        return cls(byte_order, tick_ns, link_field & _LINK_TYPE_MASK, offset + _FILE_HEADER)

    def guess_record(self, source: Source, start: int, end: int) -> "tuple[int, Pcap] | None":
        """Try this format and then the others, since the range may lie in a file that was appended."""
        data, size = source.read(start, _GUESS_DEPTH * _MAX_RECORD)
        others = (replace(self, byte_order=byte_order, tick_ns=1) for byte_order in "<>")
        for format in dict.fromkeys([self, *others]):
            if len(found := format._chained_records(data, size, end - start)):
                return start + int(found[0]), format
        return None

    def frames(self, source: Source, start: int, end: int) -> Iterator[Frames]:
        current = self
        while start < end:
            span = min(end - start, CHUNK_SIZE)
            data, size = source.read(start, span + _MAX_RECORD)
            if not size:
                return
            chunk = _Chunk(current, data, size, start)
            run = chunk.read(min(span, size))
            current = chunk.format
            if chunk.position:
                yield Frames(data, start, start + chunk.position, current, *run)
            if chunk.damage:
                raise chunk.damage
            start += chunk.position

    def advanced(self, before: "Pcap", after: "Pcap") -> "Pcap":
        return self if after.first_record == before.first_record else after

    def _chained_records(self, data: Column, size: int, limit: int) -> Column:
        """Return the positions before `limit` from which several plausible records follow one another."""
        candidates = np.arange(min(limit, _MAX_RECORD, size - _RECORD_HEADER + 1))
        seconds = self._headers(data, candidates)["seconds"].astype(np.int64)
        positions = candidates
        for _ in range(_GUESS_DEPTH):
            at_the_end = positions + _RECORD_HEADER > size
            headers = self._headers(data, np.minimum(positions, size))
            plausible = (positions <= size) & (
                at_the_end
                | (headers["fraction"] < SECOND_NS // self.tick_ns)
                & (abs(headers["seconds"] - seconds) < _GUESS_SECONDS)
                & (headers["captured"] > 0)
                & (headers["captured"] <= headers["length"])
                & (headers["length"] <= MAX_FRAME)
            )
            positions = np.where(at_the_end, positions, positions + _RECORD_HEADER + headers["captured"])
            candidates, positions, seconds = candidates[plausible], positions[plausible], seconds[plausible]
        return candidates

    def _headers(self, data: Column, positions: Column) -> Column:
        cell = self.byte_order + "u4"
        return gather(
            data, positions, [(name, cell) for name in ("seconds", "fraction", "captured", "length")]
        )

    def _walk(self, data: Column, limit: int) -> Column:
        """Follow the records one by one where guessing has failed.

        Each one's position depends on the one before.
        """
        guessed = self._guess_chain(data, limit)
        captured_at = struct.Struct(self.byte_order + "8xI").unpack_from
        buffer, header_size = data.data, _RECORD_HEADER
        records: list[int] = []
        position = int(guessed[-1])
        while position < limit:
            records.append(position)
            position += captured_at(buffer, position)[0] + header_size
        return np.concatenate([guessed[:-1], np.array(records, np.int64)])

    def _guess_chain(self, data: Column, limit: int) -> Column:
        """Return the first records, at least one, as far as the length of each proves the next guess.

        The upper half of a timestamp's seconds stays the same for hours, so numpy can search for it.
        """
        upper = 2 if self.byte_order == "<" else 0
        places = _find_pair(data[upper : upper + limit + 1], limit // _RECORD_HEADER + 1)
        ends = places + _RECORD_HEADER + self._headers(data, places)["captured"]
        # A chance match is almost never where another one ends.
        is_reached = np.append(True, ends[:-1] == places[1:])
        other_ends = ends[:-1][~is_reached[1:]]
        successors = np.minimum(np.searchsorted(places, other_ends), len(places) - 1)
        is_reached[successors[places[successors] == other_ends]] = True
        places, ends = places.compress(is_reached), ends.compress(is_reached)
        breaks = np.flatnonzero(ends[:-1] != places[1:])
        proved: Column = places[: breaks[0] + 1] if len(breaks) else places
        return proved

    def records(self, data: Column, limit: int) -> tuple[Column, Column]:
        """Return the position and header of each record before `limit`, up to the next file header."""
        positions = self._walk(data, limit)
        headers = self._headers(data, positions)
        for row in np.flatnonzero(np.isin(headers["seconds"], _MAGIC_WORDS)):
            if _is_file_header(data, positions[row]):
                return positions[:row], headers[:row]
        return positions, headers


class _Chunk:
    """This follows the records and file headers in a buffer, up to one that is damaged or not all there."""

    def __init__(self, format: Pcap, data: Column, size: int, offset: int) -> None:
        self._data, self._size, self._offset = data, size, offset
        self.format = format
        self.position = 0
        self.damage: DamagedRecord | None = None

    def read(self, limit: int) -> Run:
        runs, window = [], limit
        while self.position < limit and not self.damage:
            if _is_file_header(self._data, self.position):
                self._read_file_header()
                # A search of all the rest after each of many small files would take quadratic time.
                window = _MIN_WINDOW
            else:
                runs.append(self._read_run(min(window, limit - self.position)))
                window *= 2
        return Run.joined(runs)

    def _read_file_header(self) -> None:
        offset = self._offset + self.position
        if self.position + _FILE_HEADER > self._size:
            self.damage = DamagedRecord.cut_off(offset)
            return
        try:
            self.format = Pcap.parse(self._data[self.position :], offset)
            self.position += _FILE_HEADER
        except CaptureError as error:
            self.damage = DamagedRecord.at(offset, f"starts another file, but {error}")

    def _read_run(self, window: int) -> Run:
        records, headers = self.format.records(self._data[self.position :], window)
        starts = records + (self.position + _RECORD_HEADER)
        ends = starts + headers["captured"]
        if len(damaged := np.flatnonzero((headers["captured"] > MAX_FRAME) | (ends > self._size))):
            good = damaged[0]
            offset = self._offset + self.position + int(records[good])
            self.damage = _damage(offset, int(headers["captured"][good]))
            starts, ends, headers = starts[:good], ends[:good], headers[:good]
        if len(ends):
            self.position = int(ends[-1])
        time_ns = headers["seconds"].astype(np.int64) * SECOND_NS
        time_ns += headers["fraction"].astype(np.int64) * self.format.tick_ns
        return Run(starts, ends, time_ns, np.full(len(starts), self.format.link_type, np.int32))


def _find_pair(data: Column, most: int) -> Column:
    """Return every place of the first two bytes, or only the first if there are more than `most`.

    That happens with zeros, in a capture dated 1970.
    """
    found, count = [], 0
    for start in range(0, len(data) - 1, _SEARCHED_AT_ONCE):
        part = data[start : start + _SEARCHED_AT_ONCE + 1]
        found.append(np.flatnonzero((part[:-1] == data[0]) & (part[1:] == data[1])) + start)
        if (count := count + len(found[-1])) > most:
            return np.zeros(1, np.int64)
    return np.concatenate(found)


def _is_file_header(data: Column, position: int) -> bool:
    return data[position : position + 8].tobytes() in _HEADER_STARTS


def _damage(offset: int, captured: int) -> DamagedRecord:
    if captured > MAX_FRAME:
        return DamagedRecord.at(offset, f"claims {captured} bytes")
    return DamagedRecord.cut_off(offset)
