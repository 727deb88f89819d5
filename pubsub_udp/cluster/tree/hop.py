"""Holds what routing knows of one neighbouring broker."""

from collections.abc import Callable

from pubsub_udp.wire.peering import Fact, Links, Phase, Settled, Update

Control = Update | Links | Phase | Settled


class Hop:
    def __init__(self, link: int, broker: int, name: str, send: Callable[[Control], None]) -> None:
        """`send` must deliver each record once and in order, or else end the link."""
        self.link = link
        self.broker = broker
        self.name = name
        self.send = send
        self.facts: dict[tuple[type, Fact], None] = {}  # They apply only while the link is on the tree.
        self.phase = Phase(0, 0)
        self.sent = 0  # updates
        self.settled = 0
        self.received = 0

    def update(self, update: Update) -> None:
        self.sent += 1
        self.send(update)


Ingress = Hop | None  # where something came from; None stands for this broker's own clients
