import pytest

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import copies
from pubsub_udp.wire import ring as wire
from pubsub_udp.wire.control import (
    CONSUMED,
    CREATION,
    SUBSCRIPTION,
    Consumed,
    ConsumedOffset,
    Creation,
    Cursor,
    Subscribe,
)

OPTIONAL_BYTES = {CREATION: 1, SUBSCRIPTION: 9}  # The first release lacks their last fields.
HUGE = (1 << 64) - 1
HEAD = copies.LogHead(7, True, 0)
MEMBER = wire.RingMember("é", HUGE, "::1", 50003, True)
SUBSCRIPTION_RECORD = copies.SubscriptionRecord(1, "d", "c", ["#"], "", 0)


VALUES = [
    Creation("t", 1, 2, 3, spooled=1),
    Subscribe(1, 2, ["a", "b"], 1, 3, [Cursor(4, 5)], 6, "x = 1", "d", 7, 8, since_us=9, retained=1),
    Consumed(1, 2, "d", [ConsumedOffset("t", 3, 4)]),
    wire.View(1, 2, 3, [MEMBER], 4, [wire.PastView(1, [MEMBER, MEMBER])]),
    wire.MemberStatus(
        MEMBER, 1, 2, True, False, True, False, 3, [4, 5], wire.FounderCandidate(1, "b", 2), "10.0.0.1"
    ),
    wire.Capacity(-1, 2, 3, 4),
    wire.Ballot(1, 2, 3, 4, 5, 6, b"view"),
    copies.ReplicaReport(
        1, True, 2, False, [copies.ReplicaPosition("t", 1, 2, 3, 4, 5)], [SUBSCRIPTION_RECORD]
    ),
    copies.Fetch(1, copies.ReplicaPosition("t")),
    copies.Amendment(1, 2, "t", HEAD, [copies.CommittedOffset(1, 2)], [3], [4, 5]),
    copies.State(
        1, "t", HEAD, 2, 3, 4, [copies.EpochEntry(5, 6)], [copies.CommittedOffset(7, 8)], [Cursor(9, 10)], 11
    ),
]


@pytest.mark.parametrize(
    "codec",
    [*wire.CODECS.values(), *copies.CODECS.values(), CREATION, SUBSCRIPTION, CONSUMED],
    ids=lambda codec: codec.value_type.__name__,
)
def test_a_derived_codec_agrees_with_construct(codec):
    [value] = [each for each in VALUES if type(each) is codec.value_type]
    body = codec.layout.build(value._asdict())
    assert codec.encode(value) == body
    assert codec.decode(body + b"later fields") == value
    for length in range(len(body) - OPTIONAL_BYTES.get(codec, 0)):
        with pytest.raises(MalformedPacket):
            codec.decode(body[:length])
