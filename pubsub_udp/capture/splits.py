"""Cuts capture files into byte ranges that can be read independently.

A pcap has no sync marker, so the first record of a range can only be guessed, and a payload that is itself a
pcap fools any guess. So ranges are surveyed first: each tells where it started and where the next record
lies. A range counts only if it starts where the one before it stopped; the others are surveyed again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.frames import DamagedRecord, Frames
from pubsub_udp.capture.storage import open_source
from pubsub_udp.errors import CaptureError


class Split(NamedTuple):
    """The records that begin in a byte range."""

    file: CaptureFile
    start: int
    end: int
    aligned: bool = True  # a record begins at `start`
    first_frame: int = 1  # numbered as in Wireshark


class Extent(NamedTuple):
    """What a survey found in a split."""

    start: int | None  # None if nothing in it looks like a record
    stop: int | None  # the record after its last; None if the file cannot be followed that far
    frames: int


Surveyor = Callable[[Sequence[Split]], Sequence[Extent]]


def read_split(split: Split) -> Iterator[Frames]:
    assert split.aligned and split.file.format is not None
    with open_source(split.file.location, split.file.size) as source:
        yield from split.file.format.frames(source, split.start, split.end)


def survey(split: Split) -> Extent:
    start, frame_count = None, 0
    try:
        stop = start = split.start if split.aligned else _guess_start(split)
        if start is not None:
            for frames in read_split(split._replace(start=start, aligned=True)):
                stop = frames.next_offset
                frame_count += len(frames.start)
    except DamagedRecord:
        stop = None
    except CaptureError as error:
        raise CaptureError(f"{split.file.path}: {error}") from error
    return Extent(start, stop, frame_count)


def plan_splits(files: Sequence[CaptureFile], split_size: int, surveyor: Surveyor) -> list[Split]:
    """Splits that hold every readable record once. `surveyor` runs `survey` on many, wherever it likes."""
    chains = [_Chain(file, split_size) for file in files if file.format is not None]
    while wanted := [(chain, split) for chain in chains for split in chain.unsurveyed()]:
        extents = surveyor([split for _, split in wanted])
        for (chain, split), extent in zip(wanted, extents, strict=True):
            chain.learn(split, extent)
    return [split for chain in chains for split in chain.splits]


def _guess_start(split: Split) -> int | None:
    assert split.file.format is not None
    with open_source(split.file.location, split.file.size) as source:
        return split.file.format.guess_record(source, split.start, split.end)


class _Chain:
    """One file's ranges, and what is known so far of how they join."""

    def __init__(self, file: CaptureFile, split_size: int) -> None:
        assert file.format is not None
        first = file.format.first_record
        self._ranges = [
            Split(file, start, min(start + split_size, file.size), aligned=start == first)
            for start in range(first, file.size, split_size)
        ]
        self._extents: dict[int, Extent] = {}  # by start
        self._guesses: dict[int, int | None] = {}  # by the range's end
        self.splits = self._ranges

    def learn(self, split: Split, extent: Extent) -> None:
        self._guesses.setdefault(split.end, extent.start)
        if extent.start is not None:
            self._extents[extent.start] = extent

    def unsurveyed(self) -> list[Split]:
        """What has to be surveyed next. Once that is nothing, `splits` is final."""
        if len(self._ranges) <= 1:
            return []
        if not self._guesses:
            return self._ranges
        self.splits, wanted = [], []
        position: int | None = self._ranges[0].start
        frame = 1
        for split in self._ranges:
            if position is None:
                # Past a break, go on from the guesses, so that one round mends many breaks.
                position = self._guesses[split.end]
            if position is None or position >= split.end:
                continue
            aligned = Split(split.file, position, split.end, first_frame=frame)
            extent = self._extents.get(position)
            if extent is None:
                wanted.append(aligned)
                position = None
                continue
            self.splits.append(aligned)
            position, frame = extent.stop, frame + extent.frames
            if position is None and not wanted:
                break
        return wanted
