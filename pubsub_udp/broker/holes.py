"""Notices where a stream has skipped messages, for subscribers that cannot tell by the indices themselves."""

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import Item
from pubsub_udp.transport.cursors import Cursors, PositionType
from pubsub_udp.wire.control import GapNotice, GapReason


def hole_before(item: Item, cursors: Cursors[PositionType], now: float) -> GapNotice | None:
    """Advance the cursors of one subscription, and return a gap if no earlier one covers what is missing."""
    if not isinstance(item, Batch):
        if item.stream:
            cursors.of(item.stream, now).reached = item.last
        elif item.reason != GapReason.SPOOL:
            cursors.clear()  # This gap may stand for any stream's next hole.
        return None
    head, cursor = item.head, cursors.of(item.head.stream, now)
    missed = head.previous_kept - cursor.reached if cursor.reached else 0
    cursor.reached = max(cursor.reached, head.last)
    return GapNotice(GapReason.CUT_OFF, missed=missed, publisher=head.publisher) if missed > 0 else None
