"""Reads one split, as a task on an executor or a thread."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector, Written
from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.stages.extract import extract_tables
from pubsub_udp.analysis.timeline import FileClock, Timeline
from pubsub_udp.capture.frames import NO_TIME
from pubsub_udp.capture.splits import Split, read_split
from pubsub_udp.errors import CaptureError


def extract_split(ports: Sequence[int], timeline: Timeline, split: Split) -> Iterator[Written]:
    """Decode and extract in one go, so that Spark never sees a row for each packet."""
    reader = SplitReader(split, ports)
    yield from extract_tables(timeline, reader)
    output = Collector()
    output.write(results.SPLITS, (), reader.totals.summary())
    yield from output.drain()


def extract_connections(
    connections: Sequence[str], ports: Sequence[int], timeline: Timeline, split: Split
) -> Iterator[Written]:
    wanted = pa.array(connections, pa.string())
    batches = (batch.filter(pc.is_in(batch["connection"], wanted)) for batch in SplitReader(split, ports))
    return extract_tables(timeline, filter(len, batches))


def split_times(clocks: Mapping[str, FileClock], split: Split) -> Iterator[Written]:
    output, clock, first_frame = Collector(), clocks.get(split.file.path, FileClock()), split.first_frame
    with suppress(CaptureError):  # The main pass reports it.
        for frames in read_split(split):
            if len(timed := np.flatnonzero(frames.time_ns != NO_TIME)):
                time_ns = clock.corrected(first_frame + timed, frames.time_ns[timed])
                output.write(results.TIMES, (), int(time_ns.min()), int(time_ns.max()))
            first_frame += len(frames.time_ns)
    yield from output.drain()
