"""Finds and decodes the classic dialect's packets."""

from typing import Final

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.decoding.windowed import Found
from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.capture.network import Datagrams
from pubsub_udp.wire.header import MAX_DATAGRAM, Kind

_KINDS: Final = [Kind.ACK, *range(Kind.CREATION, Kind.MESSAGE + 1)]
_HEADER_SIZE: Final = layouts.HEADER.itemsize
_TEXT_PREFIX_SIZE: Final = (
    32  # This many bytes of text are checked in bulk, before any work for a single packet.
)


def decode_classic(data: Column, datagrams: Datagrams, candidates: Column, on_our_port: Column) -> Found:
    """Return the classic packets among the candidates.

    The header is too small to tell from noise. So on ports other than ours, only NULs may follow the text."""
    rows = candidates[np.isin(data[datagrams.start[candidates]], _KINDS)]
    start, end = datagrams.start[rows], datagrams.captured_end[rows]
    sized = (start + _HEADER_SIZE <= end) & (datagrams.end[rows] - start <= MAX_DATAGRAM)
    rows = rows[sized & (on_our_port[rows] | _starts_like_text(data, start + _HEADER_SIZE, end))]

    kept, texts = [], []
    for row in rows.tolist():
        body = data[datagrams.start[row] + _HEADER_SIZE : datagrams.captured_end[row]].tobytes()
        text, _, padding = body.partition(b"\0")
        if on_our_port[row] or not any(padding.strip(b"\0")):
            kept.append(row)
            texts.append(text)
    rows = np.array(kept, np.int64)
    start = datagrams.start[rows]
    head = gather(data, start, layouts.HEADER)
    columns = {
        "kind": pa.array(head["type"].astype(np.int16)),
        "topic": pa.array(head["topic"].astype(np.int64)),
        "sequence": pa.array(head["sequence"].astype(np.int64)),
        "size": pa.array((datagrams.end[rows] - start).astype(np.int32)),
        "starts_datagram": pa.array(np.ones(len(rows), bool)),
        **dict.fromkeys(("hides_packets", "hides_datagrams"), pa.array(np.zeros(len(rows), bool))),
        "text": pa.array(texts, pa.binary()),
    }
    return Found(rows, start, columns)


def _starts_like_text(data: Column, start: Column, end: Column) -> Column:
    glance = gather(data, start, f"V{_TEXT_PREFIX_SIZE}").view(np.uint8).reshape(-1, _TEXT_PREFIX_SIZE)
    is_text = (glance != 0) & (np.arange(_TEXT_PREFIX_SIZE) < (end - start)[:, None])
    like_text: Column = np.asarray(~(is_text[:, 1:] & ~is_text[:, :-1]).any(axis=1))
    return like_text
