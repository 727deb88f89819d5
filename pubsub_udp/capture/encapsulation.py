"""Follow link and tunnel headers to the next IP header, in many frames at once."""

from typing import Final

import numpy as np

from pubsub_udp.capture import link, tunnels
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.protocols import PROTOCOL_LIMIT, TOO_DEEP, TRUNCATED, Payloads

_DECODERS: Final = link.DECODERS | tunnels.DECODERS
_MAX_HEADERS: Final = 32  # between two IP headers

HAS_DECODER: Final = np.zeros(PROTOCOL_LIMIT, bool)
HAS_DECODER[list(_DECODERS)] = True


def decapsulate(data: Column, protocol: Column, start: Column, end: Column) -> Payloads:
    """Return the first protocol without a decoder in each frame, and its start. That is usually IP."""
    protocol, start = protocol.copy(), start.copy()
    rows = np.flatnonzero(HAS_DECODER[protocol])
    for _ in range(_MAX_HEADERS):
        if not len(rows):
            break
        for number, group in _by_protocol(protocol, rows):
            protocol[group], start[group] = _DECODERS[number](data, start[group], end[group])
        protocol[start > end] = TRUNCATED
        rows = np.flatnonzero(HAS_DECODER[protocol])
    protocol[rows] = TOO_DEEP
    return protocol, np.minimum(start, end)


def _by_protocol(protocol: Column, rows: Column) -> list[tuple[int, Column | slice]]:
    """Group the rows. Where all frames are alike, a slice saves the cost of indexing."""
    if (protocol == protocol[0]).all():
        return [(int(protocol[0]), slice(None))]
    numbers = protocol[rows]
    return [(number, rows[numbers == number]) for number in np.unique(numbers).tolist()]
