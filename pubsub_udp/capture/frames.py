"""Every capture format implements `Format`, and is read into `Frames`."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple, Protocol, Self

import numpy as np

from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.storage import Source
from pubsub_udp.errors import CaptureError

CHUNK_SIZE: Final = 16 << 20  # read and decoded at a time, which bounds a task's memory
MAX_FRAME: Final = 262_144  # libpcap's limit for the link types that we read
SECOND_NS: Final = 1_000_000_000
NO_TIME: Final = -1
NO_LINK_TYPE: Final = -1


class Frames(NamedTuple):
    """These are consecutive frames.

    Each column has a row per frame, and positions count from the start of `data`.
    """

    data: Column
    data_offset: int  # of `data` in the file
    next_offset: int  # of the record after the last one here
    next_format: "Format"  # to read that record with
    start: Column
    end: Column  # of the captured bytes, which a snap length may have cut short
    time_ns: Column  # or NO_TIME
    link_type: Column  # or NO_LINK_TYPE


class Run(NamedTuple):
    """This holds the columns of Frames for consecutive records that one format reads."""

    start: Column
    end: Column
    time_ns: Column
    link_type: Column

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        if len(runs) == 1:
            return runs[0]
        return cls(*map(np.concatenate, zip(np.zeros((4, 0), np.int64), *runs, strict=True)))


class DamagedRecord(CaptureError):
    """The file cannot be followed past this record. All before it is good."""

    @classmethod
    def cut_off(cls, offset: int) -> Self:
        return cls(f"the last record, at offset {offset}, is cut off")

    @classmethod
    def at(cls, offset: int, fault: str) -> Self:
        return cls(f"the record at offset {offset} {fault}; the rest was not read")


class Format(Protocol):
    """This is a capture format, with all that a file has said about its records so far. It is hashable."""

    @property
    def first_record(self) -> int: ...

    def guess_record(self, source: Source, start: int, end: int) -> tuple[int, Self] | None:
        """Return the first offset in the range that looks like the start of a record, and a format to try."""

    def frames(self, source: Source, start: int, end: int) -> Iterator[Frames]:
        """Read the record at `start` and all others that begin before `end`. This may raise DamagedRecord."""

    def advanced(self, before: Self, after: Self) -> Self:
        """Return what this format becomes over the records that turned `before` into `after`."""
