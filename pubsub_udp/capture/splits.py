"""Cut capture files into byte ranges that can be read independently.

A capture has no sync marker, so the first record of a range can only be guessed, and a payload that is itself
a capture fools any guess. So ranges are surveyed first: each tells where it started and where the next record
lies. A range counts only if it starts where the one before it stopped, and with the format (the last pcap
header, or the pcapng interfaces) that it stopped with; the others are surveyed again. So is a range in which
a tunnel's fragmented packet goes on, because that packet may hold an inner fragment.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

from pubsub_udp.capture.compressed import Decompressed
from pubsub_udp.capture.dissection import Dissection
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.fragments import BoundaryFragments, Fragment, Reassembler, stored_parts, with_content
from pubsub_udp.capture.frames import DamagedRecord, Format, Frames
from pubsub_udp.capture.network import Datagrams, find_datagrams
from pubsub_udp.capture.storage import Source, open_file
from pubsub_udp.errors import CaptureError

_GUESSES: Final = 4


class Split(NamedTuple):
    """A split holds the records that begin in a byte range. A compressed file is one split."""

    file: CaptureFile
    start: int
    end: int
    aligned: bool = True  # a record begins at `start`
    first_frame: int = 1  # numbered as in Wireshark
    format: Format | None = None  # at `start`; None for that of the file's first record
    waiting: tuple[Fragment, ...] = ()  # earlier fragments of datagrams that go on in this split


class RecordStart(NamedTuple):
    """This says where a record begins, and how to read it."""

    offset: int
    format: Format


class Extent(NamedTuple):
    """This is what a survey found in a split."""

    start: RecordStart | None  # None if nothing in it looks like a record
    stop: RecordStart | None  # the record after its last; None if the file cannot be followed that far
    frames: int = 0
    boundary_fragments: tuple[Fragment, ...] = ()
    waiting: tuple[Fragment, ...] = ()  # the earlier fragments that the survey was given


Surveyor = Callable[[Sequence[Split]], Sequence[Extent]]


def read_split(split: Split) -> Iterator[Frames]:
    assert split.aligned
    with open_file(split.file.location, split.file.size) as stored:
        if split.file.codec:
            yield from _read_compressed(split, Decompressed(stored, split.file.codec))
        else:
            yield from _format_of(split).frames(stored, split.start, split.end)


def read_datagrams(split: Split) -> Iterator[tuple[Frames, Datagrams]]:
    reassembler = Reassembler(_with_contents(split))
    for frames in read_split(split):
        yield frames, find_datagrams(frames, reassembler)


def survey(split: Split) -> Extent:
    try:
        with open_file(split.file.location, split.file.size) as stored:
            if split.aligned:
                return _follow(stored, RecordStart(split.start, _format_of(split)), split)[0]
            return _guess_and_follow(stored, split)
    except CaptureError as error:
        raise CaptureError(f"{split.file.path}: {error}") from error


def plan_splits(files: Sequence[CaptureFile], split_size: int, surveyor: Surveyor) -> list[Split]:
    """Return splits that hold every readable record once.

    `surveyor` runs `survey` on many, wherever it likes.
    """
    chains = [_Chain(file, split_size) for file in files if file.format is not None]
    unfinished = chains
    while wanted := [(chain, split) for chain in unfinished for split in chain.unsurveyed()]:
        extents = surveyor([split for _, split in wanted])
        for (chain, split), extent in zip(wanted, extents, strict=True):
            chain.learn(split, extent)
        unfinished = list(dict.fromkeys(chain for chain, _ in wanted))
    return [split for chain in chains for split in chain.splits()]


def _format_of(split: Split) -> Format:
    format = split.format or split.file.format
    assert format is not None
    return format


def _read_compressed(split: Split, source: Decompressed) -> Iterator[Frames]:
    try:
        yield from _format_of(split).frames(source, split.start, sys.maxsize)
    except DamagedRecord as error:
        raise DamagedRecord(f"{source.problem}: {error}" if source.problem else str(error)) from None
    if source.problem:
        raise DamagedRecord(source.problem)


def _with_contents(split: Split) -> list[Fragment]:
    if not split.waiting:
        return []
    parts = [part for fragment in split.waiting for part in stored_parts(fragment)]
    first, end = min(part.offset for part in parts), max(part.offset + part.size for part in parts)
    with open_file(split.file.location, split.file.size) as stored:
        data, _ = stored.read(first, end - first)

    def read(offset: int, size: int) -> bytes:
        return data[offset - first :][:size].tobytes()

    return [with_content(fragment, read) for fragment in split.waiting]


def _guess_and_follow(source: Source, split: Split) -> Extent:
    """Guess the first record, and follow the records from there.

    A wrong guess mostly meets nonsense where the payload that fooled it ends, and a true record comes next.
    """
    offset = split.start
    for _ in range(_GUESSES):
        guess = _format_of(split).guess_record(source, offset, split.end)
        if guess is None:
            break
        extent, reached = _follow(source, RecordStart(*guess), split)
        if extent.stop is not None:
            return extent
        offset = reached + 1
    return Extent(None, None)


def _follow(source: Source, start: RecordStart, split: Split) -> tuple[Extent, int]:
    """Follow the records from `start`. Return their extent, and the offset that was reached."""
    stop, frame_count, boundary = start, 0, BoundaryFragments(start.offset)
    reassembler = Reassembler(_with_contents(split))
    try:
        for frames in start.format.frames(source, start.offset, split.end):
            stop = RecordStart(frames.next_offset, frames.next_format)
            frame_count += len(frames.start)
            for fragment in Dissection(frames, reassembler).fragments:
                boundary.add(fragment)
    except DamagedRecord:
        return Extent(start, None, frame_count, boundary.fragments(), split.waiting), stop.offset
    return Extent(start, stop, frame_count, boundary.fragments(), split.waiting), stop.offset


class _Chain:
    """This holds one file's ranges, and what is known so far of how they join."""

    def __init__(self, file: CaptureFile, split_size: int) -> None:
        assert file.format is not None
        self._first = first = RecordStart(file.format.first_record, file.format)
        self._ranges = [
            Split(file, start, min(start + split_size, file.size), aligned=start == first.offset)
            for start in range(first.offset, file.size, split_size)
        ]
        if file.codec:
            self._ranges = [Split(file, first.offset, max(file.size, first.offset))]
        self._extents: dict[int, dict[Format, Extent]] = {}  # by the offset and format that they start with
        self._guesses: dict[int, RecordStart | None] = {}  # by the range's end
        self._joined: list[tuple[Split, Extent]] = []

    def learn(self, split: Split, extent: Extent) -> None:
        self._guesses.setdefault(split.end, extent.start)
        if extent.start is not None:
            self._extents.setdefault(extent.start.offset, {})[extent.start.format] = extent

    def unsurveyed(self) -> list[Split]:
        """Return what has to be surveyed next. Once that is nothing, `splits` can be called."""
        if len(self._ranges) <= 1:
            return []
        if not self._guesses:
            return self._ranges
        self._joined, wanted = [], []
        record: RecordStart | None = self._first
        for split in self._ranges:
            # Past a break, go on from the guesses, so that one round mends many breaks.
            record = record or self._guesses[split.end]
            if record is None or record.offset >= split.end:
                continue
            aligned = Split(split.file, record.offset, split.end, format=record.format)
            if extent := self._extents.get(record.offset, {}).get(record.format):
                self._joined.append((aligned, extent))
            else:
                wanted.append(aligned)
            record = self._after(record)
            if record is None and not wanted:
                break
        return wanted or self._lacking_tunnel_fragments()

    def splits(self) -> list[Split]:
        if len(self._ranges) <= 1:
            return self._ranges
        splits, frame, reassembler = [], 1, Reassembler()
        for split, extent in self._joined:
            waiting = reassembler.waiting({fragment.key for fragment in extent.boundary_fragments})
            splits.append(split._replace(first_frame=frame, waiting=tuple(waiting)))
            frame += extent.frames
            for fragment in extent.boundary_fragments:
                reassembler.add(fragment)
        return splits

    def _lacking_tunnel_fragments(self) -> list[Split]:
        """Return the splits that were surveyed without the earlier fragments of a tunnel's packet.

        Each round settles one more depth of nesting, because outer fragments never depend on inner ones.
        """
        wanted = []
        for split, (_, extent) in zip(self.splits(), self._joined, strict=True):
            keys = {part.key for part in split.waiting + extent.boundary_fragments if part.may_open_tunnel}
            waiting = tuple(part for part in split.waiting if part.key in keys)
            if waiting != extent.waiting:
                wanted.append(split._replace(waiting=waiting))
        return wanted

    def _after(self, record: RecordStart) -> RecordStart | None:
        """A survey that assumed other interfaces still shows where the next range starts, and how."""
        extents = self._extents.get(record.offset, {})
        extent = extents.get(record.format) or next(iter(extents.values()), None)
        if extent is None or extent.start is None or extent.stop is None:
            return None
        return RecordStart(
            extent.stop.offset, record.format.advanced(extent.start.format, extent.stop.format)
        )
