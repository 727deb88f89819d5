"""A neighbouring broker, as routing sees it."""

from collections.abc import Callable

from pubsub_udp.wire.peering import Fact, Links, Phase, Settled, Update

Control = Update | Links | Phase | Settled


class Hop:
    def __init__(self, link: int, broker: int, name: str, send: Callable[[Control], None]) -> None:
        """What is given to `send` arrives once and in order, or the link ends."""
        self.link = link
        self.broker = broker
        self.name = name
        self.send = send
        self.facts: dict[tuple[type, Fact], None] = {}  # all that it has told; they count while on the tree
        self.phase = Phase(0, 0)
        self.sent = 0  # updates
        self.settled = 0
        self.received = 0

    def update(self, update: Update) -> None:
        self.sent += 1
        self.send(update)


Ingress = Hop | None  # None is this broker's own clients
