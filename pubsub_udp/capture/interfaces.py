"""A pcapng interface gives the link type, snap length and clock of the packets that name it."""

import struct
from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import NO_TIME, SECOND_NS

_FIXED_FIELDS: Final = 8
_OPTION_HEADER: Final = 4
_END_OF_OPTIONS: Final = 0
_IF_TSRESOL: Final = 9
_IF_TSOFFSET: Final = 14
_POWER_OF_TWO: Final = 0x80
_END_OF_TIME_NS: Final = 1 << 63


class Interface(NamedTuple):
    link_type: int
    snap_length: int  # 0 for none
    ticks_per_second: int = 1_000_000
    offset_seconds: int = 0

    @classmethod
    def parse(cls, body: bytes, byte_order: str) -> "Interface":
        interface = cls(*struct.unpack_from(byte_order + "H2xI", body))
        for code, value in _options(body, byte_order):
            if code == _IF_TSRESOL and len(value) == 1:
                base = 2 if value[0] & _POWER_OF_TWO else 10
                interface = interface._replace(ticks_per_second=base ** (value[0] & ~_POWER_OF_TWO))
            elif code == _IF_TSOFFSET and len(value) == 8:
                interface = interface._replace(offset_seconds=struct.unpack(byte_order + "q", value)[0])
        return interface

    def times_ns(self, ticks: Column) -> Column:
        """Return nanoseconds since 1970, or NO_TIME for a time that 64 bits cannot hold."""
        tick_ns, inexact = divmod(SECOND_NS, self.ticks_per_second)
        offset_ns = self.offset_seconds * SECOND_NS
        if not inexact and abs(offset_ns) + int(ticks.max(initial=0)) * tick_ns < _END_OF_TIME_NS:
            return np.maximum(ticks.astype(np.int64) * tick_ns + offset_ns, NO_TIME)
        # Python's integers are slower, but neither overflow nor round.
        exact = ticks.astype(object) * SECOND_NS // self.ticks_per_second + offset_ns
        return np.where((exact >= 0) & (exact < _END_OF_TIME_NS), exact, NO_TIME).astype(np.int64)


def _options(body: bytes, byte_order: str) -> Iterator[tuple[int, bytes]]:
    position = _FIXED_FIELDS
    while position + _OPTION_HEADER <= len(body):
        code, size = struct.unpack_from(byte_order + "HH", body, position)
        if code == _END_OF_OPTIONS:
            return
        position += _OPTION_HEADER
        yield code, body[position : position + size]
        position += size + -size % 4
