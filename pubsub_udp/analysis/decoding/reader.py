"""Reads a split into batches of the packet table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding.classic import decode_classic
from pubsub_udp.analysis.decoding.schema import CLASSIC_DIALECT, WINDOWED_DIALECT, labels, packet_batch
from pubsub_udp.analysis.decoding.windowed import Found, decode_windowed
from pubsub_udp.analysis.grouping import factorize
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import Frames
from pubsub_udp.capture.network import Datagrams, Endpoints, find_datagrams
from pubsub_udp.capture.splits import Split, read_split
from pubsub_udp.errors import CaptureError
from pubsub_udp.wire.header import DEFAULT_PORT


@dataclass
class SplitTotals:
    """All traffic in a split, ours or not."""

    path: str
    start: int
    frames: int = 0
    udp_datagrams: int = 0
    udp_payload_bytes: int = 0
    first_ns: int | None = None
    last_ns: int | None = None
    problem: str | None = None

    def add(self, frames: Frames, datagrams: Datagrams) -> None:
        self.frames += len(frames.start)
        self.udp_datagrams += len(datagrams.frame)
        self.udp_payload_bytes += int((datagrams.end - datagrams.start).sum())
        if len(datagrams.frame):
            if self.first_ns is None:
                self.first_ns = int(frames.time_ns[datagrams.frame[0]])
            self.last_ns = int(frames.time_ns[datagrams.frame[-1]])


class SplitReader:
    """Iterates over a split's packets. `totals` is complete after that."""

    def __init__(self, split: Split, ports: Sequence[int] = ()) -> None:
        self._split = split
        self._ports = list(ports)
        self.totals = SplitTotals(split.file.path, split.start)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        try:
            for frames in read_split(self._split):
                datagrams = find_datagrams(frames)
                yield from self._decode(frames, datagrams)
                self.totals.add(frames, datagrams)
        except CaptureError as error:
            self.totals.problem = str(error)

    def _decode(self, frames: Frames, datagrams: Datagrams) -> Iterator[pa.RecordBatch]:
        ports = self._ports or [DEFAULT_PORT]
        on_our_port = np.isin(datagrams.source.port, ports) | np.isin(datagrams.destination.port, ports)
        candidates = np.flatnonzero(on_our_port) if self._ports else np.arange(len(on_our_port))
        for dialect, found in (
            (WINDOWED_DIALECT, decode_windowed(frames.data, datagrams, candidates)),
            (CLASSIC_DIALECT, decode_classic(frames.data, datagrams, candidates, on_our_port)),
        ):
            if len(found.start):
                yield self._batch(frames, datagrams, dialect, found)

    def _batch(self, frames: Frames, datagrams: Datagrams, dialect: str, found: Found) -> pa.RecordBatch:
        frame = datagrams.frame[found.datagram]
        same = np.zeros(len(frame), np.int32)
        whereabouts = {
            "file": labels(same, [self._split.file.path]),
            "frame": pa.array(frame + self._split.first_frame + self.totals.frames),
            "offset": pa.array(found.start + frames.data_offset),
            "time_ns": pa.array(frames.time_ns[frame]),
            "src": _addresses(datagrams.source, found.datagram),
            "dst": _addresses(datagrams.destination, found.datagram),
            "dialect": labels(same, [dialect]),
        }
        return packet_batch(whereabouts | found.columns)


def _addresses(endpoints: Endpoints, rows: Column) -> pa.Array:
    codes, examples = factorize(*(column[rows] for column in endpoints))
    return labels(codes, map(endpoints.text, rows[examples].tolist()))
