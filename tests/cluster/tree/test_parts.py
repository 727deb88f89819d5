"""Checks covering, overlap and the Bloom filter against their definitions. Cost is counted, not timed."""

from random import Random

import pytest

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.hop import Hop
from pubsub_udp.cluster.tree.models.bloom import false_positive_rate, make_bloom, may_contain
from pubsub_udp.cluster.tree.models.covering import MAX_COMPARED, ForwardedSubscriptions, Interest
from pubsub_udp.cluster.tree.models.model import filter_of
from pubsub_udp.cluster.tree.models.overlap import Overlap
from pubsub_udp.matching.covering import pattern_covers, pattern_matches
from pubsub_udp.matching.filters import Filter
from tests.cluster.tree.test_random_networks import PATTERNS, TOPICS, random_conditions, written


def random_filter(random):
    return written(random_conditions(random)) or ""


def count_calls(monkeypatch, name):
    calls, method = [], getattr(Filter, name)
    monkeypatch.setattr(Filter, name, lambda *pair: calls.append(None) or method(*pair))
    return calls


def forwarding_link():
    """Return a link's subscriptions, and the set of those that its far end knows."""
    far_end = set()

    def take(subscription):
        (far_end.add if subscription.present else far_end.remove)(
            Interest(subscription.pattern, subscription.where)
        )

    return ForwardedSubscriptions(Hop(1, 2, "far", take), True, Trace()), far_end


@pytest.mark.parametrize("seed", range(4))
def test_a_link_carries_each_wanted_subscription_or_a_wider_one(seed):
    random, (forwarded, far_end), wanted = Random(seed), forwarding_link(), []
    for _ in range(200):
        if wanted and random.random() < 0.45:
            forwarded.drop(wanted.pop(random.randrange(len(wanted))))
        elif (interest := Interest(random.choice(PATTERNS), random_filter(random))) not in wanted:
            wanted.append(interest)
            forwarded.want(interest, filter_of(interest.where), "c")
        assert far_end <= set(wanted)
        for pattern, where in wanted:
            assert any(
                pattern_covers(each.pattern, pattern) and filter_of(each.where).covers(filter_of(where))
                for each in far_end
            )


@pytest.mark.parametrize(("bounds", "sent"), [(range(300), 1), (range(300, 0, -1), 300)])
@pytest.mark.plain_only
def test_a_chain_of_ever_narrower_or_wider_filters_costs_linear_time(monkeypatch, bounds, sent):
    calls, (forwarded, far_end) = count_calls(monkeypatch, "covers"), forwarding_link()
    interests = [Interest("t", f"p > {bound}") for bound in bounds]
    for interest in [*interests, Interest("t", "p > 1000")]:
        forwarded.want(interest, filter_of(interest.where), "c")
    assert len(far_end) == sent
    for interest in interests:
        forwarded.drop(interest)
    assert far_end == {Interest("t", "p > 1000")}
    assert len(calls) <= MAX_COMPARED * 301


@pytest.mark.parametrize("seed", range(4))
def test_a_subscription_is_met_exactly_while_an_advertisement_overlaps_it(seed):
    random, overlap, offers, met = Random(seed), Overlap(), [], {}
    for _ in range(300):
        chance, offer = random.random(), (random.choice(TOPICS), random_filter(random))
        interest = Interest(random.choice([*PATTERNS, "a/x/#"]), random_filter(random))
        if chance < 0.3 and offers:
            met |= dict.fromkeys(overlap.withdraw(*offers.pop(random.randrange(len(offers)))), False)
        elif chance < 0.55 and offer not in offers:
            offers.append(offer)
            met |= dict.fromkeys(overlap.advertise(*offer), True)
        elif chance < 0.75 and met:
            del met[gone := random.choice(list(met))]
            overlap.remove_interest(gone)
        elif interest not in met:
            overlap.add_interest(interest, filter_of(interest.where))
            met[interest] = overlap.is_met(interest)
        for each, is_met in met.items():
            texts = [text for topic, text in offers if pattern_matches(each.pattern, topic)]
            expected = any(filter_of(each.where).overlaps(filter_of(text)) for text in texts)
            assert is_met == overlap.is_met(each) == expected


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.plain_only
def test_many_topics_come_and_go_without_a_look_at_each_wildcard_subscription(monkeypatch, order):
    calls, overlap, topics = count_calls(monkeypatch, "overlaps"), Overlap(), [f"t/{n}" for n in range(100)]
    for number in range(100):
        overlap.add_interest(Interest("#", f"k = {number}"), filter_of(f"k = {number}"))
    for topic in topics:
        overlap.advertise(topic, "")
    assert sum(len(overlap.withdraw(topic, "")) for topic in topics[::order]) == 100
    assert len(calls) <= 200


@pytest.mark.parametrize("size", [1, 10, 300])
def test_a_bloom_filter_holds_its_links_and_others_at_the_rate_that_it_reports(size):
    random = Random(size)
    links = [(random.getrandbits(64), random.choice([n, f"client{n}"])) for n in range(size)]
    bloom = make_bloom(links)
    assert all(may_contain(bloom, link) for link in links)
    measured = sum(may_contain(bloom, (random.getrandbits(64), 1)) for _ in range(10_000)) / 10_000
    assert false_positive_rate(bloom) < 0.01
    assert measured == pytest.approx(false_positive_rate(bloom), abs=0.002)


def test_no_bloom_filter_holds_nothing():
    assert not may_contain(b"", (1, 2))
