"""Builds networks of brokers for tests."""

from itertools import pairwise

import pytest

from pubsub_udp.sim.overlay import Overlay

MODELS = ["advertise", "flood", "rendezvous"]
in_every_model = pytest.mark.parametrize("routing", MODELS)


def settled(links, **settings):
    overlay = Overlay(links, **settings)
    overlay.settle()
    return overlay


def line(names, **settings):
    return settled(pairwise(names), **settings)


def cycle(names, **settings):
    return settled(pairwise(names + names[0]), **settings)


def random_links(random, count, extra):
    names = [f"b{number}" for number in range(count)]
    random.shuffle(names)
    links = [(name, random.choice(names[:position])) for position, name in enumerate(names) if position]
    return links + [tuple(random.sample(names, 2)) for _ in range(extra)]


def sent(overlay, source, target):
    return next(peer for peer in overlay.status(source)["peers"] if peer["name"] == target)[
        "publications_sent"
    ]


def advertise(client, overlay, topic, where=None, strength=None):
    return client.outcome(client.node.advertiser.advertise(topic, where, strength, overlay.now))


def assert_tables_empty(overlay):
    for name, broker in overlay.brokers.items():
        status = overlay.status(name)
        assert [status[table] for table in ("clients", "advertisements", "subscriptions", "routes")] == [
            []
        ] * 4
        router = broker.cluster.router
        assert not any(hop.facts for hop in router.hops.values()) and not router._held
        assert broker.cluster.outbox.is_empty and not broker.cluster.outbox.bytes
