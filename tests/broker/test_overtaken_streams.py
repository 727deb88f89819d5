"""A returning subscription's replay can overtake what another broker has kept. That part is then a gap."""

from types import SimpleNamespace

import pytest

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.sim.world import World
from pubsub_udp.wire.batch import Contents, Handling, decode_batch_head, encode_batch
from pubsub_udp.wire.control import Cursor, GapNotice, GapReason, Overflow, Subscribe

OLD, NEW = 7, 8


def batch_of(stream, index, born, publisher=b"p", **handling):
    body = encode_batch(stream, index, index - 1, publisher, Contents([b"x"]), Handling(**handling))
    return Batch(decode_batch_head(body), body, born, born, 0)


@pytest.mark.parametrize("comes_during_the_replay", [False, True])
@pytest.mark.parametrize(
    ("late", "is_gap"),
    [
        (batch_of(OLD, 2, 4.0), True),
        (batch_of(OLD, 2, 6.0), False),  # A will is a stream of its own, and its client may go on after it.
        (batch_of(OLD, 2, 4.0, b"other"), False),
        (batch_of(NEW, 2, 4.0), False),  # A spool's clock may have been set back.
    ],
)
def test_a_publishers_older_stream_never_follows_its_newer_one(late, is_gap, comes_during_the_replay):
    gap = GapNotice(GapReason.CUT_OFF, OLD, 2, 2, 1, "p", previous=1)
    assert queued_after_the_replay(late, comes_during_the_replay) == [gap if is_gap else late]


@pytest.mark.parametrize("comes_during_the_replay", [False, True])
def test_an_overtaken_batch_still_tells_what_was_lost_before_it(comes_during_the_replay):
    assert queued_after_the_replay(batch_of(OLD, 50, 4.0, dropped=3), comes_during_the_replay) == [
        GapNotice(GapReason.SPOOL, missed=3, publisher="p"),
        GapNotice(GapReason.CUT_OFF, OLD, 50, 50, 1, "p", previous=46),
    ]


def queued_after_the_replay(late, comes_during_the_replay):
    queues, backlog = [], World().broker.core.subscriptions.backlog
    sink = SimpleNamespace(offer=queues.append)
    request = Subscribe(1, 1, ["t"], Overflow.WAIT, standing_us=1, cursors=[Cursor(OLD, 1)])
    subscription = Subscription(Session("s", 1, sink), request, EVERYTHING, backlog, 0)
    subscription.attach()
    subscription.await_history()
    if comes_during_the_replay:
        subscription.put_live("t", late, 10)
    subscription.put("t", replayed := batch_of(NEW, 1, 5.0), 10, is_history=True)
    subscription.go_live(10)
    if not comes_during_the_replay:
        subscription.put_live("t", late, 10)
    first, *rest = queues[0].waiting
    assert first == replayed
    assert subscription.queued_bytes == replayed.weight + (late.weight if late in rest else 0)
    return rest
