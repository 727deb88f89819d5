"""What an executor makes of one split."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis import results
from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.parcels import Key, Outbox
from pubsub_udp.analysis.steps.evidence import evidence_of
from pubsub_udp.analysis.timeline import FileClock, Timeline
from pubsub_udp.capture.frames import NO_TIME
from pubsub_udp.capture.splits import Split, read_split
from pubsub_udp.errors import CaptureError


def split_evidence(
    ports: Sequence[int], timeline: Timeline, position: int, split: Split
) -> Iterator[pa.RecordBatch]:
    """Decodes and boils down in one go, so that Spark never sees a row for each packet."""
    reader = SplitReader(split, ports)
    yield from evidence_of(timeline, reader)
    outbox = Outbox()
    outbox.note(results.SPLITS, Key(position), reader.totals)
    yield from outbox.drain()


def split_times(clocks: Mapping[str, FileClock], position: int, split: Split) -> Iterator[pa.RecordBatch]:
    outbox, clock, first_frame = Outbox(), clocks.get(split.file.path, FileClock()), split.first_frame
    with suppress(CaptureError):  # the analysis proper reports it
        for frames in read_split(split):
            if len(timed := np.flatnonzero(frames.time_ns != NO_TIME)):
                time_ns = clock.corrected(first_frame + timed, frames.time_ns[timed])
                outbox.note(results.TIMES, Key(position), int(time_ns.min()), int(time_ns.max()))
            first_frame += len(frames.time_ns)
    yield from outbox.drain()
