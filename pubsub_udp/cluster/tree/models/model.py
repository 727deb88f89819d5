"""Defines what a routing model must do. A new one subclasses `Model`, and is named in `router.MODELS`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.filter_syntax import parse_written_filter
from pubsub_udp.matching.filters import Filter
from pubsub_udp.wire.peering import Registration, RemoteAdvertisement, RemoteSubscription

ModelUpdate = RemoteSubscription | RemoteAdvertisement | Registration


@lru_cache(maxsize=1024)
def filter_of(text: str) -> Filter:
    return parse_written_filter(text)


class NextHop(NamedTuple):
    hop: Hop
    positions: Collection[int] | None  # None is the whole batch
    bloom: bytes = b""


class Row(NamedTuple):
    topic: str
    where: str
    hop: Hop
    client: str = ""


class Model(ABC):
    upstream: Hop | None = None  # where a message has to go before it can be routed
    needs_advertisements = False
    routes_at_the_root = False

    def __init__(self, covering: bool, trace: Trace) -> None:
        self.covering = covering
        self.trace = trace

    @abstractmethod
    def apply(self, update: ModelUpdate, via: Ingress) -> None:
        """Add or withdraw an entry. For one `via`, each entry is added once and withdrawn once."""

    @abstractmethod
    def route(self, topic: str, batch: OpenedBatch, via: Ingress, origin: int, bloom: bytes) -> list[NextHop]:
        """Return where the messages go. Several results for one hop are in the order of their messages."""

    @abstractmethod
    def attach(self, hop: Hop) -> None:
        """Add a hop that has joined the tree. The router applies its facts next."""

    @abstractmethod
    def detach(self, hop: Hop) -> None:
        """Remove a hop that has left the tree. The router has already withdrawn its facts."""

    @abstractmethod
    def subscriptions(self) -> Iterable[Row | None]:
        """Yield the subscriptions that lead to another broker, and None for each entry that gives no row.

        The tables may change between two rows, so this and `advertisements` iterate over copies.
        """

    def enter(self, tree: Tree, hops: Mapping[int, Hop]) -> None:  # noqa: B027
        """Start a new epoch. `hops` holds this broker's hops on the tree, by link."""

    def advertisements(self) -> Iterable[Row]:
        return ()

    def may_be_wanted(self, topic: str) -> bool:
        """Return False only if no other broker has a subscriber for this `$` topic."""
        return True

    def reaches(self, client: str, bloom: bytes) -> bool:
        """Return whether a message may go on to this local client, if it matches."""
        return True

    def status(self) -> dict[str, Any]:
        return {}
