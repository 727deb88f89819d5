"""The pcap format: one file header, then records that only their lengths hold together."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np

from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.capture.frames import CHUNK_SIZE, MAX_FRAME, SECOND_NS, DamagedRecord, Frames
from pubsub_udp.capture.link import LINK_LAYERS, link_name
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
_LINK_TYPE_MASK: Final = 0xFFFF  # the upper bits describe the frame check sequence
_RESERVED_BITS: Final = 0x0BFF_0000
_MAJOR_VERSION: Final = 2
_GUESS_DEPTH: Final = 4  # records that must follow one another for a guess
_GUESS_SECONDS: Final = 86_400  # and how far apart they may be


@dataclass(frozen=True)
class Pcap:
    byte_order: str
    tick_ns: int
    link_type: int
    first_record: int = _FILE_HEADER

    @classmethod
    def open(cls, source: Source) -> "Pcap":
        data, size = source.read(0, _FILE_HEADER)
        if size < _FILE_HEADER:
            raise CaptureError("the file ends inside its pcap header")
        byte_order, tick_ns = MAGICS[data[:4].tobytes()]
        version, link_field = struct.unpack_from(byte_order + "4xH14xI", data.data)
        if version != _MAJOR_VERSION:
            raise CaptureError(f"pcap version {version} is not supported")
        if link_field & _RESERVED_BITS:
            raise CaptureError("its pcap header is damaged: reserved bits of the link type are set")
        link_type = link_field & _LINK_TYPE_MASK
        if link_type not in LINK_LAYERS:
            raise CaptureError(f"{link_name(link_type)} is not supported")
        return cls(byte_order, tick_ns, link_type)

    def guess_record(self, source: Source, start: int, end: int) -> "tuple[int, Pcap] | None":
        longest = _RECORD_HEADER + MAX_FRAME
        data, size = source.read(start, _GUESS_DEPTH * longest)
        candidates = np.arange(min(end - start, longest, size - _RECORD_HEADER + 1))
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
        return (start + int(candidates[0]), self) if len(candidates) else None

    def frames(self, source: Source, start: int, end: int) -> Iterator[Frames]:
        while start < end:
            span = min(end - start, CHUNK_SIZE)
            data, size = source.read(start, span + _RECORD_HEADER + MAX_FRAME)
            if not size:
                return
            records = self._walk(data, min(span, size))
            headers = self._headers(data, records)
            ends = records + _RECORD_HEADER + headers["captured"]
            damaged = np.flatnonzero((headers["captured"] > MAX_FRAME) | (ends > size))
            good = int(damaged[0]) if len(damaged) else len(records)
            if good:
                yield self._frames(data, start, records[:good], headers[:good], ends[:good])
            if len(damaged):
                raise _damage(start + int(records[good]), int(headers["captured"][good]))
            start += int(ends[-1])

    def advanced(self, before: "Pcap", after: "Pcap") -> "Pcap":
        return self

    def _headers(self, data: Column, positions: Column) -> Column:
        cell = self.byte_order + "u4"
        return gather(
            data, positions, [(name, cell) for name in ("seconds", "fraction", "captured", "length")]
        )

    def _walk(self, data: Column, limit: int) -> Column:
        """Every record's place depends on the one before. Python follows them where guessing has failed."""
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
        """The first records, as far as each guess is proved by the length of the one before. At least one.

        The upper half of a timestamp's seconds stays the same for hours, so numpy can search for it.
        """
        upper = 2 if self.byte_order == "<" else 0
        wanted = data[upper : upper + 2].view(np.uint16)[0]
        found = []
        for parity in (0, 1):
            cells = data[upper + parity :][: (limit - parity + 1) // 2 * 2].view(np.uint16)
            found.append(np.flatnonzero(cells == wanted) * 2 + parity)
            if len(found[-1]) > limit // _RECORD_HEADER:  # such as zeros, in a capture dated 1970
                return np.zeros(1, np.int64)
        places = np.sort(np.concatenate(found), kind="stable")
        ends = places + _RECORD_HEADER + self._headers(data, places)["captured"]
        # A chance match is almost never where another one ends.
        successors = np.minimum(np.searchsorted(places, ends), len(places) - 1)
        is_reached = places == 0
        is_reached[successors[places[successors] == ends]] = True
        places, ends = places[is_reached], ends[is_reached]
        breaks = np.flatnonzero(ends[:-1] != places[1:])
        proved: Column = places[: breaks[0] + 1] if len(breaks) else places
        return proved

    def _frames(self, data: Column, offset: int, records: Column, headers: Column, ends: Column) -> Frames:
        time_ns = headers["seconds"].astype(np.int64) * SECOND_NS
        time_ns += headers["fraction"].astype(np.int64) * self.tick_ns
        link_type = np.full(len(records), self.link_type, np.int32)
        return Frames(
            data, offset, offset + int(ends[-1]), self, records + _RECORD_HEADER, ends, time_ns, link_type
        )


def _damage(offset: int, captured: int) -> DamagedRecord:
    if captured > MAX_FRAME:
        return DamagedRecord.at(offset, f"claims {captured} bytes")
    return DamagedRecord.cut_off(offset)
