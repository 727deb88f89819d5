"""Says what the IP bytes of each datagram were spent on.

Each packet counts for its own purpose. What the packets of a datagram share (the IP and UDP headers, the tag,
and the compact form's connection id, stamp and number) counts for the purpose that made it leave.
"""

from typing import Final

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding.heads import Heads
from pubsub_udp.analysis.decoding.schema import BYTE_USES, DATAGRAM_BYTES, bitmap
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.header import REDUNDANT, RETRANSMISSION, Kind

# A datagram with packets of several purposes was sent for the one that comes first here.
_PURPOSES: Final = ("headers", "resends", "repair", "keepalives", "acks")
_NEW, _RESENDS, _REPAIR, _KEEPALIVES, _ACKS = map(np.uint8, range(len(_PURPOSES)))
_BY_KIND: Final = np.full(256, _NEW)
_BY_KIND[[Kind.ACK, Kind.NAK]] = _ACKS
_BY_KIND[[Kind.HEARTBEAT, Kind.IDLE_PROBE]] = _KEEPALIVES
_BY_KIND[Kind.REPAIR] = _REPAIR
_HAS_MESSAGES: Final = np.isin(np.arange(256), [Kind.PUBLICATION, Kind.COPY, Kind.ANSWER])


def datagram_bytes(
    heads: Heads, is_compact: bool, ip_size: Column, is_chunk: Column, batch_overhead: Column
) -> pa.Array:
    """Return a struct for each packet that starts a datagram. `ip_size` is that of the IP and UDP headers."""
    purpose = _BY_KIND.take(heads.kind)
    purpose[heads.flags & RETRANSMISSION != 0] = _RESENDS
    if is_compact:
        purpose[heads.flags & REDUNDANT != 0] = _REPAIR
    has_payload = is_chunk & (purpose == _NEW) & _HAS_MESSAGES.take(heads.kind)
    payload = (heads.body_end - heads.body_start - batch_overhead).astype(np.int32) * has_payload
    own = (heads.end - heads.start - heads.shared_size).astype(np.int32) - payload
    shared = (heads.shared_size + ip_size * heads.starts_datagram).astype(np.int32)

    later = np.flatnonzero(~heads.starts_datagram)
    starts = np.flatnonzero(heads.starts_datagram)
    first = starts[later - np.arange(len(later)) - 1]
    reason = purpose.copy()
    np.minimum.at(reason, first, purpose[later])
    np.add.at(shared, first, shared[later])
    shared[later] = 0
    sizes = {"payload": payload} | {
        name: own * (purpose == code) + shared * (reason == code) for code, name in enumerate(_PURPOSES)
    }
    for size in sizes.values():
        np.add.at(size, first, size[later])
    members = [pa.array(sizes[name]) for name in BYTE_USES]
    return pa.Array.from_buffers(DATAGRAM_BYTES, len(own), [bitmap(heads.starts_datagram)], children=members)
