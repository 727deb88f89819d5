"""What every capture format is read into, and what a format has to provide."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.storage import Source
from pubsub_udp.errors import CaptureError


class Frames(NamedTuple):
    """Consecutive frames. Each column has a row per frame, and positions count from the start of `data`."""

    data: Column
    data_offset: int  # of `data` in the file
    next_offset: int  # of the record after the last one here
    start: Column
    end: Column  # of the captured bytes, which a snap length may have cut short
    time_ns: Column
    link_type: Column


class DamagedRecord(CaptureError):
    """The file cannot be followed past this record. All before it is good."""


class Format(Protocol):
    """A capture format, with whatever the file's header says about its records."""

    @property
    def first_record(self) -> int: ...

    def guess_record(self, source: Source, start: int, end: int) -> int | None:
        """The first offset in the range that looks like the start of a record."""

    def frames(self, source: Source, start: int, end: int) -> Iterator[Frames]:
        """The record at `start` and all others that begin before `end`. May raise DamagedRecord."""
