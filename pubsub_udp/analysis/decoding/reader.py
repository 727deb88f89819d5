"""Reads a split into batches of the packet table."""

from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding.classic import decode_classic
from pubsub_udp.analysis.decoding.schema import CLASSIC_DIALECT, WINDOWED_DIALECT, labels, packet_batch
from pubsub_udp.analysis.decoding.windowed import Found, decode_windowed
from pubsub_udp.analysis.keys import factorize
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import NO_TIME, Frames
from pubsub_udp.capture.ip import NO_IP_ID
from pubsub_udp.capture.network import Datagrams, Endpoints
from pubsub_udp.capture.splits import Split, read_datagrams
from pubsub_udp.capture.totals import SplitTotals
from pubsub_udp.errors import CaptureError
from pubsub_udp.wire.header import DEFAULT_PORT, Kind

_KIND_NAMES: Final = [
    {kind.value: kind.name for kind in Kind}.get(code, f"type {code}") for code in range(128)
]
_UNTIMED: Final = "some pubsub-udp packets have no timestamp, so disregard the times measured from this file"


class SplitReader:
    """Iterates over a split's packets. `totals` is complete after that."""

    def __init__(self, split: Split, ports: Sequence[int] = ()) -> None:
        self._split = split
        self._ports = list(ports)
        self._is_ours = np.isin(np.arange(1 << 16), self._ports or [DEFAULT_PORT])  # by port
        self.totals = SplitTotals(split.file.path, split.start)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        try:
            for frames, datagrams in read_datagrams(self._split):
                yield from self._decode(frames, datagrams)
                self.totals.add(frames, datagrams)
        except CaptureError as error:
            self.totals.damage = str(error)

    def _decode(self, frames: Frames, datagrams: Datagrams) -> Iterator[pa.RecordBatch]:
        on_our_port = self._is_ours[datagrams.source.port] | self._is_ours[datagrams.destination.port]
        candidates = np.flatnonzero(on_our_port) if self._ports else np.arange(len(on_our_port))
        for found in decode_windowed(datagrams, candidates, on_our_port):
            yield self._batch(frames, datagrams, WINDOWED_DIALECT, found)
        if len((found := decode_classic(datagrams.data, datagrams, candidates, on_our_port)).start):
            yield self._batch(frames, datagrams, CLASSIC_DIALECT, found)

    def _batch(self, frames: Frames, datagrams: Datagrams, dialect: str, found: Found) -> pa.RecordBatch:
        frame = datagrams.frame[found.datagram]
        time_ns = frames.time_ns[frame]
        if (time_ns == NO_TIME).any():
            self.totals.cautions.add(_UNTIMED)
            time_ns = np.maximum(time_ns, 0)
        same = np.zeros(len(frame), np.int32)
        whereabouts = {
            "file": labels(same, [self._split.file.path]),
            "frame": pa.array(frame + self._split.first_frame + self.totals.frames),
            "offset": pa.array(found.start + (datagrams.offset - datagrams.start)[found.datagram]),
            "time_ns": pa.array(time_ns),
            "src": _addresses(datagrams.source, found.datagram),
            "dst": _addresses(datagrams.destination, found.datagram),
            "dialect": labels(same, [dialect]),
        }
        if dialect == CLASSIC_DIALECT:
            # A classic packet has no number, so only the IP id tells one captured twice from one sent twice.
            ip_id = datagrams.ip_id[found.datagram]
            whereabouts["ip_id"] = pa.array(ip_id, mask=ip_id == NO_IP_ID)
        batch = packet_batch(
            whereabouts | found.columns | {"kind_name": labels(found.columns["kind"], _KIND_NAMES)}
        )
        # Datagrams joined from fragments lie after all others in the buffer.
        return batch if datagrams.data is frames.data else batch.take(np.argsort(frame, kind="stable"))


def _addresses(endpoints: Endpoints, rows: Column) -> pa.Array:
    varying = [column[rows] for column in endpoints if column.min() < column.max()]
    codes, examples = factorize(*varying or [np.zeros(len(rows), np.int64)])
    return labels(codes, map(endpoints.text, rows[examples].tolist()))
