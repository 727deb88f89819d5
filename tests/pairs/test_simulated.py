"""Every pair of features works or is refused with the reason: alone, in each routing model and in a ring."""

import pytest

from pubsub_udp.errors import PubSubError
from tests.cluster.tree.graphs import MODELS
from tests.pairs.covering import covering, pairs_of
from tests.pairs.site import SHAPES, TOPIC, Site
from tests.pairs.story import Story

FEATURES = [
    *("filter", "pattern", "history", "strength", "ttl", "recipient", "will", "request", "durable", "drop"),
    *("large", "keys", "classic", "strict", "store", "retained", "mqtt", "repair", "metered", "spool"),
    *("group", "manual", "since", "old client", "old broker", "old peer"),
]
OLDER = "is of an older release, without"
REFUSED = {
    frozenset(pair): reason
    for *pair, reason in [
        ("history", "since", "starts with history or from a time, so give only one of them"),
        ("retained", "history", "retained excludes history and since"),
        ("retained", "since", "retained excludes history and since"),
        ("retained", "group", "retained excludes a group and ack='manual'"),
        ("retained", "manual", "retained excludes a group and ack='manual'"),
        ("group", "recipient", "a member of a group, which cannot be addressed"),
        ("old broker", "group", f"{OLDER} groups and manual acknowledgement; upgrade it"),
        ("old broker", "manual", f"{OLDER} groups and manual acknowledgement; upgrade it"),
        ("old broker", "since", f"{OLDER} subscriptions that start from a time; upgrade it"),
        ("old broker", "retained", f"{OLDER} retained messages; upgrade it"),
    ]
}
# In these pairs the first feature would hide the second from a third.
OVERRULING = [
    *(("filter", each) for each in ("will", "classic", "mqtt")),
    *((each, "drop") for each in ("durable", "group", "manual")),
    *((each, "classic") for each in ("keys", "large")),
    *(("old broker", each) for each in ("repair", "mqtt")),
]
AT_ONCE = 8


def features_of(shape):
    """Only a routed network has a peer between the publisher's broker and the subscriber's."""
    return [each for each in FEATURES if each != "old peer" or shape in MODELS]


APART = {*REFUSED, *map(frozenset, OVERRULING)}
STORIES = [(shape, row) for shape in SHAPES for row in covering(features_of(shape), AT_ONCE, APART)]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_pair_is_played_and_none_is_hidden_by_another(shape):
    rows = [row for each, row in STORIES if each == shape]
    assert set().union(*map(pairs_of, rows)) == pairs_of(features_of(shape))
    assert all(len(row) == 2 for row in rows if pairs_of(row) & APART)


@pytest.mark.parametrize(("shape", "features"), STORIES, ids=["+".join([a, *b]) for a, b in STORIES])
def test_features_work_together_or_are_refused_with_a_reason(shape, features, tmp_path):
    story = Story(shape, features, tmp_path)
    if reason := REFUSED.get(frozenset(features)):
        with pytest.raises(PubSubError, match=reason):
            story.play()
    else:
        story.play()


@pytest.mark.parametrize("shape", SHAPES[:-1])
def test_a_durable_subscription_without_a_store_or_a_ring_is_refused_with_a_reason(shape):
    site = Site(shape, ())
    reader = site.client("s", site.far).subscribe(TOPIC, durable="d")
    assert "start it with --store DIR, or in a ring" in str(reader.subscribed.failure)
