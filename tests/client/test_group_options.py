import pytest

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.sim.world import World


@pytest.mark.parametrize(
    ("patterns", "options", "words"),
    [
        (["t"], {"ack": "later"}, "'auto' or 'manual'"),
        (["t"], {"order": "topic"}, "order needs a group"),
        (["t"], {"dead_letter": "d"}, "dead_letter needs a group"),
        (["t"], {"group": ""}, "cannot be empty"),
        (["t"], {"group": 7}, "must be a str"),
        (["t"], {"group": "a/b"}, "contains '/'"),
        (["t"], {"group": "g", "order": "time"}, "'topic' or None"),
        (["t"], {"group": "g", "max_unacked": 0}, "from 1 to 100,000"),
        (["t"], {"group": "g", "ack_timeout": 0}, "above 0"),
        (["t"], {"group": "g", "ack_timeout": "30"}, "must be a number"),
        (["t"], {"group": "g", "max_deliveries": 3}, "needs a topic"),
        (["t"], {"group": "g", "dead_letter": "d/#"}, "for subscribing"),
        (["#"], {"group": "g", "dead_letter": "d"}, "its own dead-letter topic"),
        (["$share/g"], {}, "write $share/NAME/PATTERN"),
        (["$share/g/t", "u"], {}, "the same group"),
        (["$share/g/t"], {"group": "h"}, "the same group"),
    ],
)
def test_a_bad_option_is_refused_by_name_before_anything_is_sent(patterns, options, words):
    client = World().client("c")
    with pytest.raises(InvalidArgument) as raised:
        client.subscribe(*patterns, group_options=GroupOptions(**options))
    assert words in str(raised.value)
    assert not client.node.subscriber.subscriptions and not client.node.requests.pending
