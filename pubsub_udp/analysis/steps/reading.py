"""What an executor makes of one split."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from pubsub_udp.analysis import results
from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.parcels import Key, Outbox
from pubsub_udp.analysis.steps.evidence import evidence_of
from pubsub_udp.analysis.timeline import Timeline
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


def split_times(position: int, split: Split) -> Iterator[pa.RecordBatch]:
    outbox = Outbox()
    with suppress(CaptureError):  # the analysis proper reports it
        for frames in read_split(split):
            if len(time_ns := frames.time_ns[frames.time_ns != NO_TIME]):
                extremes = ((split.file.path, int(extreme)) for extreme in (time_ns.min(), time_ns.max()))
                outbox.note(results.TIMES, Key(position), *extremes)
    yield from outbox.drain()
