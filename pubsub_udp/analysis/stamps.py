"""Does arithmetic on times that come from send stamps, which wrap after 35 minutes."""

from typing import Final

import numpy as np

from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.header import STAMP_MASK, STAMPS_PER_SECOND

TICK_NS: Final = 10**9 // STAMPS_PER_SECOND
PERIOD_NS: Final = (STAMP_MASK + 1) * TICK_NS
# Rounding may put this much between two measurements that each take two stamps.
ROUNDING_NS: Final = 2 * TICK_NS


def wrapped(ns: Column) -> Column:
    """Return the values less whole periods, as near to 0 as possible."""
    nearest: Column = (ns + PERIOD_NS // 2) % PERIOD_NS - PERIOD_NS // 2
    return nearest


def unwrapped(ns: Column) -> Column:
    """Return the values less whole periods, with the first near 0 and each near the one before it."""
    if not len(ns) or ns.max() - ns.min() < PERIOD_NS // 2:
        return np.asarray(ns - (ns[:1] - wrapped(ns[:1])).sum())
    return np.cumsum(wrapped(np.diff(ns, prepend=0)))
