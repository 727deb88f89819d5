"""Looks at a simulated broker, and prepares it, through its status and its seams."""

from pubsub_udp.broker.requests import submit
from pubsub_udp.broker.session import Session
from pubsub_udp.wire.control import Creation


def topics_of(broker):
    """Return the status's rows of topics, by name."""
    return {row["name"]: row for row in broker.status(0)["topics"]}


def clients_of(broker):
    return [row["name"] for row in broker.status(0)["clients"]]


def peer_of(broker, client):
    """Return the transport's side of a client's connection."""
    peers = broker.listener.peers.values()
    (peer,) = (each for each in peers if each.handler and each.handler.session.name == client)
    return peer


def create_topics(broker, names):
    """Create topics without a network, which would take long for thousands."""
    session = Session("creator", 1)
    for name in names:
        submit(broker.core, session, Creation(name), lambda outcome, now: None, 0)
