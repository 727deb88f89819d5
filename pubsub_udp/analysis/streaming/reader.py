"""Plans the micro-batches of a stream of packets.

An offset counts the whole frames of each capture, and a micro-batch is the frames between two offsets. So
Spark's checkpoint is all the state there is. What the reader keeps in memory only saves reading files again.
"""

import sys
import warnings
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition

from pubsub_udp.analysis.source import MIN_SPLIT, share_out
from pubsub_udp.analysis.source_options import Registration, SourceOptions
from pubsub_udp.analysis.streaming.frame_range import FrameRange
from pubsub_udp.analysis.streaming.identity import CaptureId
from pubsub_udp.analysis.streaming.listing import Listing
from pubsub_udp.analysis.streaming.offsets import Offset, Position, decode_offset, encode_offset
from pubsub_udp.analysis.streaming.tail import Tail
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.errors import CaptureError


class PacketStreamReader(DataSourceStreamReader):
    def __init__(self, options: SourceOptions, registration: Registration) -> None:
        self._options = options
        self._registration = registration
        self._latest: dict[CaptureId, Position] = {}
        self._listing: Listing | None = None
        self._tails: dict[CaptureId, Tail] = {}
        self._warned: set[str] = set()

    def initialOffset(self) -> Offset:
        return encode_offset({})

    def latestOffset(self, start: Offset | None = None, limit: object = None) -> Offset:
        """Count the frames that are there now. Spark passes `start` only from version 4.2 on."""
        known = self._latest if start is None else decode_offset(start)
        listing = self._list()
        latest = {capture: position for capture, position in known.items() if not listing.is_deleted(capture)}
        # Without `start`, a limit could take the offset back behind the checkpoint's after a restart.
        room = (start is not None and self._options.max_frames) or sys.maxsize
        for capture, file in listing.captures.items():
            position = latest.get(capture, Position())
            if not room or (file.size, bool(file.codec)) == (position.size, position.is_compressed):
                continue
            try:
                frames = self._advance(capture, file).frames
            except CaptureError as error:
                # It may have been rotated since it was listed. The next trigger tries again.
                self._warn(f"{file.path}: {error}")
            else:
                taken = min(max(frames - position.frames, 0), room)
                size = file.size if position.frames + taken >= frames else 0
                latest[capture], room = (
                    Position(position.frames + taken, size, bool(file.codec)),
                    room - taken,
                )
        self._latest = latest
        self._tails = {capture: tail for capture, tail in self._tails.items() if capture in latest}
        return encode_offset(latest)

    def partitions(self, start: Offset, end: Offset) -> list[InputPartition]:
        before, after = decode_offset(start), decode_offset(end)
        if self._listing is None:
            self._latest = after  # Spark repeats an unfinished micro-batch first, after a restart.
        listing = self._listing or self._list()
        ranges: list[FrameRange] = []
        for capture, position in after.items():
            first = before.get(capture, Position()).frames + 1
            if first <= position.frames:
                ranges += self._frame_ranges(listing, capture, first, position.frames)
        tasks = share_out([each.split for each in ranges], self._registration.parallelism)
        return [InputPartition([ranges[place] for place in task]) for task in tasks]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        for frame_range in partition.value:
            yield from frame_range.packets(self._options.ports)

    def _list(self) -> Listing:
        with self._registration.in_working_directory():
            listing = Listing(self._options.paths)
        for file in listing.unreadable:
            if self._listing is None and file.problem == "no such file" and file.path in self._options.paths:
                raise CaptureError(f"{file.path}: no such file or folder")
            if file.problem != "the file is empty":  # tcpdump leaves it so until its buffer is full.
                self._warn(f"{file.path}: {file.problem}")
        self._listing = listing
        return listing

    def _advance(self, capture: CaptureId, file: CaptureFile) -> Tail:
        tail = self._tails.get(capture)
        if tail is None or not tail.can_advance_to(file):
            tail = self._tails[capture] = Tail(file, self._options.split_size or MIN_SPLIT)
        tail.advance(file)
        if tail.damage:
            self._warn(f"{file.path}: {tail.damage}")
        return tail

    def _frame_ranges(self, listing: Listing, capture: CaptureId, first: int, last: int) -> list[FrameRange]:
        if capture not in listing.captures:
            if not listing.is_deleted(capture):
                raise CaptureError("a capture of the unfinished micro-batch cannot be read now")
            self._warn(f"a capture was deleted or overwritten before its frames {first} to {last} were read")
            return []
        tail = self._advance(capture, listing.captures[capture])
        return [
            FrameRange(capture, split, max(first, split.first_frame), min(last, last_frame))
            for split, last_frame in tail.splits_after(first - 1)
            if split.first_frame <= last
        ]

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(problem, stacklevel=2)
