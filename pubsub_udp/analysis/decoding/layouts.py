"""Expresses the wire's construct layouts as numpy types."""

from typing import Final

import numpy as np

from pubsub_udp.wire import ack, batch, control, header
from pubsub_udp.wire.layout import Layout, fields


def dtype_of(*layouts: Layout) -> np.dtype[np.void]:
    members = fields(*layouts)
    return np.dtype(
        {
            "names": list(members),
            "formats": [f">u{field.size}" for field in members.values()],
            "offsets": [field.offset for field in members.values()],
        }
    )


HEADER: Final = dtype_of(header.HEADER)
HEAD: Final = dtype_of(header.HEADER, header.EXTENSION)
AGE: Final = dtype_of(header.AGE)
FRAGMENT_POSITION: Final = dtype_of(header.FRAGMENT_POSITION)
STAMP: Final = dtype_of(header.STAMP)
ACK_HEAD: Final = dtype_of(ack.ACK_HEAD)
ACK_RANGE: Final = dtype_of(ack.ACK_RANGE)
BATCH_HEAD: Final = dtype_of(batch.BATCH_HEAD)
BATCH_CELL: Final = np.dtype(f">u{batch.CELL.sizeof()}")
CREDIT: Final = dtype_of(control.CREDIT.layout)
GAP_HEAD: Final = dtype_of(control.GAP_HEAD)
