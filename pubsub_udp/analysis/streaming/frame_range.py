"""Reads a range of a capture's frames on an executor, although the file may have been rotated since."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.streaming.identity import CaptureId, compressed_names, identify
from pubsub_udp.capture.files import inspect
from pubsub_udp.capture.splits import Split
from pubsub_udp.errors import CaptureError


class FrameRange(NamedTuple):
    capture: CaptureId
    split: Split  # It holds the range, and may hold frames of other micro-batches too.
    first: int
    last: int

    def packets(self, ports: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the range's packets.

        Raise CaptureError if frames are missing, so that Spark does not commit the micro-batch."""
        split = self._current_split()
        reader = SplitReader(split, ports)
        for batch in reader:
            frame = batch["frame"].to_numpy()
            yield batch.filter((frame >= self.first) & (frame <= self.last)).cast(PACKETS)
        if split.first_frame + reader.totals.frames <= self.last:
            raise CaptureError(f"{split.file.path}: {reader.totals.damage or 'the file shrank'}")
        self._current_split()  # A ring buffer may have overwritten the file during the read.

    def _current_split(self) -> Split:
        planned = self.split.file
        if identify(inspect(planned.location)) == self.capture:
            return self.split
        for file in map(inspect, compressed_names(planned.location)):
            if file.format is not None and identify(file) == self.capture:
                return Split(file._replace(path=planned.path), file.format.first_record, file.size)
        raise CaptureError(
            f"{planned.path} was deleted or overwritten before its frames {self.first} to {self.last}"
            " were read; restart the query to go on without them"
        )
