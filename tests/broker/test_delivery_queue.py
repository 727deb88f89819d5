import pytest

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.batch import UNKNOWN_COUNT, Contents, DeliveryOptions, decode_batch_head, encode_batch
from pubsub_udp.wire.control import GAP, GapNotice, GapReason


def batch_after(dropped):
    body = encode_batch(1, 1, 0, b"p", Contents([b"x"]), DeliveryOptions(dropped=dropped))
    return Batch(decode_batch_head(body), body, 0, 0, 0)


def first_gap_after_dropping(items):
    queue = DeliveryQueue("t", 0, 1, lambda *_: None, is_durable=False)
    for item in items:
        queue.put(item)
        queue.drop_oldest(GapReason.OVERFLOW, 0)
    return GAP.decode(GAP.encode(queue.take(0)))


@pytest.mark.parametrize("dropped", [UNKNOWN_COUNT + 1, 2**64 - 1])
def test_an_implausible_count_of_dropped_messages_is_malformed(dropped):
    with pytest.raises(MalformedPacket, match="count of dropped messages is too large"):
        batch_after(dropped)


@pytest.mark.parametrize(("counts", "total"), [([3, 4], 7), ([3, UNKNOWN_COUNT, 4], 0)])
def test_the_counts_of_dropped_batches_add_up_unless_one_is_unknown(counts, total):
    gap = first_gap_after_dropping(map(batch_after, counts))
    assert (gap.reason, gap.missed) == (GapReason.SPOOL, total)


@pytest.mark.parametrize(("counts", "total"), [([2**63, 2**63 - 1], 2**64 - 1), ([2**63, 2**63, 5], 0)])
def test_a_sum_that_does_not_fit_a_gap_is_unknown(counts, total):
    gaps = [GapNotice(GapReason.CUT_OFF, missed=count) for count in counts]
    assert first_gap_after_dropping(gaps).missed == total
