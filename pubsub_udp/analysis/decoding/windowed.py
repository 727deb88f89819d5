"""Decodes the windowed dialect's packets, in both of its forms."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding import bodies
from pubsub_udp.analysis.decoding.acks import acks
from pubsub_udp.analysis.decoding.batches import Batches
from pubsub_udp.analysis.decoding.datagram_bytes import datagram_bytes
from pubsub_udp.analysis.decoding.framing import Framing
from pubsub_udp.analysis.decoding.heads import NO_STAMP, Heads
from pubsub_udp.analysis.decoding.schema import Columns, flagged, labels, masked
from pubsub_udp.analysis.keys import factorize, hexadecimal
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.network import Datagrams
from pubsub_udp.wire import header


class Found(NamedTuple):
    datagram: Column  # the row in Datagrams
    start: Column
    columns: Columns


def decode_windowed(datagrams: Datagrams, candidates: Column, on_our_port: Column) -> Iterator[Found]:
    """Yield the packets of the long form, and then the compact ones."""
    framing = Framing(datagrams, candidates, on_our_port)
    for heads, is_compact in ((framing.long, False), (framing.compact, True)):
        if heads is not None:
            columns = _of_heads(heads, is_compact) | _hidden(heads, datagrams, framing.reached)
            yield Found(heads.buffer, heads.start, columns | _of_contents(heads, datagrams, is_compact))


def _of_heads(heads: Heads, is_compact: bool) -> Columns:
    codes, examples = factorize(heads.connection)
    flags = {
        "from_listener": header.FROM_LISTENER,
        "retransmission": header.RETRANSMISSION,
        "sealed": header.SEALED,
        "redundant": header.REDUNDANT * is_compact,
        "ack_later": header.ACK_LATER * is_compact,
    }
    return {
        "kind": pa.array(heads.kind),
        "topic": pa.array(heads.topic),
        "size": pa.array((heads.end - heads.start).astype(np.int32)),
        "starts_datagram": flagged(heads.starts_datagram),
        "connection": labels(codes, map(hexadecimal, heads.connection[examples].tolist())),
        "number": pa.array(heads.number),
        "compact": flagged(np.full(len(codes), is_compact)),
        **{name: flagged(heads.flags & flag != 0) for name, flag in flags.items()},
    }


def _hidden(heads: Heads, datagrams: Datagrams, reached: Column) -> Columns:
    hides_packets = heads.end == np.where(reached < datagrams.end, reached, -1)[heads.buffer]
    is_offloaded = (datagrams.end - datagrams.start > header.MAX_DATAGRAM)[heads.buffer]
    return {"hides_packets": flagged(hides_packets), "hides_datagrams": flagged(hides_packets & is_offloaded)}


def _of_contents(heads: Heads, datagrams: Datagrams, is_compact: bool) -> Columns:
    """Return the columns of what follows the length field, as far as the capture shows it."""
    visible_end = np.minimum(heads.body_end, datagrams.captured_end[heads.buffer])
    shows_head = heads.body_start <= visible_end
    is_sequenced = heads.flags & header.SEQUENCED != 0
    record_end = heads.offset + (heads.body_end - heads.body_start)
    record_size = np.where(heads.flags & header.FRAGMENT != 0, heads.total, record_end)
    is_chunk = is_sequenced & shows_head & (record_size <= header.MAX_RECORD)
    is_chunk &= (heads.offset <= record_end) & (record_end <= record_size)
    columns = {
        "age_us": masked(heads.age_us, is_chunk),
        "record_start": masked(heads.offset, is_chunk),
        "record_end": masked(record_end, is_chunk),
        "record_size": masked(record_size, is_chunk),
    }
    if is_compact:
        columns["sequence"] = masked(heads.sequence * is_sequenced, shows_head)
        columns["stamp"] = pa.array(heads.stamp)
        columns["distance"] = masked(heads.distance, is_chunk & (heads.flags & header.REDUNDANT != 0))
    else:
        columns["sequence"] = pa.array(heads.sequence)
        columns["stamp"] = masked(heads.stamp, shows_head & (heads.stamp != NO_STAMP))

    opens = ~is_sequenced | (is_chunk & (heads.offset == 0))
    packets = bodies.Bodies.of(datagrams.data, heads, opens, visible_end, is_compact)
    batches = Batches(packets)
    ip_size = datagrams.header_sizes()[heads.buffer]
    columns["datagram_bytes"] = datagram_bytes(heads, is_compact, ip_size, is_chunk, batches.overhead)
    return columns | acks(packets) | batches.columns | bodies.notices(packets) | bodies.names(packets)
