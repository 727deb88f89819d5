"""Knows which runs of brokers are the same broker, and what each needs kept while it is out of reach.

A broker with a store has one identity for as long as it has that store and that name. Without a store, each
run has its own. An identity is flooded right after its incarnation, and so before the link states that bring
the broker into reach. A broker of an earlier release has none, and passes none on.
"""

from collections.abc import Iterable
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.log.storage import DURABLE_BIT
from pubsub_udp.cluster.tree.neighbour import Neighbour, Neighbours
from pubsub_udp.matching.names import ALL_LEVELS
from pubsub_udp.wire.peering import Identity

IDENTITY: Final = "identity"  # This fact in the store holds the number, and then the broker's name.
STORE_BIT: Final = 2
MAX_PATTERNS: Final = 64  # A broker whose durable subscriptions have more asks for every topic.


def key_of(identity: Identity) -> int:
    """Return the key of the broker's committed offsets. It also shows whether the broker has a store."""
    return identity.number & ~STORE_BIT | DURABLE_BIT | STORE_BIT * identity.has_store


class Identities:
    def __init__(self, own: int, is_capable: bool, core: BrokerCore, neighbours: Neighbours) -> None:
        self.by_broker: dict[int, Identity] = {}
        self.origins: dict[int, int] = {}  # the number of each broker that has a store, by incarnation
        self.has_news = False
        self.keeps_backlogs = is_capable and core.log.has_store
        self._own = own
        self._core = core
        self._neighbours = neighbours
        self._registry_version = -1
        self._name = core.context.settings.name.encode()
        stored = core.log.facts.get(IDENTITY, b"")
        # A copy of a store under another name is another broker.
        self.is_stored = stored[8:] == self._name
        if is_capable:
            number = int.from_bytes(stored[:8]) if self.is_stored else own
            self._add(Identity(own, 1, number, core.log.has_store))

    def start(self, now: float) -> None:
        """Describe the durable subscriptions that the store has brought."""
        if own := self.by_broker.get(self._own):
            has_older = self._core.log.offsets.registry.durable_count > 0
            self._add(own._replace(has_older_subscriptions=has_older))
            self.review(now)

    def store(self) -> None:
        if self.keeps_backlogs and not self.is_stored:
            self.is_stored = True
            self._core.log.set_fact(IDENTITY, self.origins[self._own].to_bytes(8) + self._name)

    def send(self, broker: int, neighbour: Neighbour, now: float) -> None:
        if neighbour.knows_backlogs and broker in self.by_broker:
            neighbour.send(self.by_broker[broker], now)

    def receive(self, identity: Identity, came_from: Neighbour, now: float) -> None:
        known = self.by_broker.get(identity.broker)
        if identity.broker != self._own and (known is None or identity.version > known.version):
            self._spread(identity, came_from, now)

    def forget(self, broker: int) -> None:
        self.by_broker.pop(broker, None)
        self.origins.pop(broker, None)

    def add_patterns(self, patterns: Iterable[str], now: float) -> None:
        """Announce a durable subscription's patterns at once, so that they arrive before it is answered."""
        if own := self.by_broker.get(self._own):
            self._announce(own, {*own.patterns, *patterns}, now)

    def review(self, now: float) -> None:
        registry, own = self._core.log.offsets.registry, self.by_broker.get(self._own)
        if own and registry.version != self._registry_version:
            self._registry_version = registry.version
            durable = (
                each for each in registry.by_key.values() if each.record.durable and not each.has_expired
            )
            patterns = {pattern for each in durable for pattern in each.patterns}
            self._announce(own, {ALL_LEVELS} if self._core.context.settings.keep else patterns, now)

    def _announce(self, own: Identity, patterns: set[str], now: float) -> None:
        listed = [ALL_LEVELS] if ALL_LEVELS in patterns or len(patterns) > MAX_PATTERNS else sorted(patterns)
        if listed != list(own.patterns):
            self._spread(own._replace(version=own.version + 1, patterns=listed), None, now)

    def _spread(self, identity: Identity, came_from: Neighbour | None, now: float) -> None:
        self._add(identity)
        for neighbour in self._neighbours.by_link.values():
            if neighbour is not came_from:
                self.send(identity.broker, neighbour, now)

    def _add(self, identity: Identity) -> None:
        self.by_broker[identity.broker], self.has_news = identity, True
        if identity.has_store:
            self.origins[identity.broker] = identity.number
