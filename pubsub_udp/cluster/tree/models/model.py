"""What a routing model is. A new one subclasses `Model`, and is named in `router.MODELS`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.filter_syntax import parse_written_filter
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.values import Value
from pubsub_udp.wire.peering import Registration, RemoteAdvertisement, RemoteSubscription


@lru_cache(maxsize=1024)
def filter_of(text: str) -> Filter:
    return parse_written_filter(text)


class Messages(Protocol):
    @property
    def attributes(self) -> Sequence[Mapping[str, Value]]:
        """Costly, since the batch has to be opened. Empty if no message has any."""

    def __len__(self) -> int: ...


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

    def __init__(self, covering: bool, trace: Trace) -> None:
        self.covering = covering
        self.trace = trace

    @abstractmethod
    def apply(self, update: RemoteSubscription | RemoteAdvertisement | Registration, via: Ingress) -> None:
        """Each is added once and withdrawn once for a `via`."""

    @abstractmethod
    def route(
        self, topic: str, messages: Messages, came_from: Ingress, origin: int, bloom: bytes
    ) -> list[NextHop]:
        """The shares of one hop are in the order of their messages."""

    @abstractmethod
    def attach(self, hop: Hop) -> None:
        """The hop has joined the tree. What it has told is applied next."""

    @abstractmethod
    def detach(self, hop: Hop) -> None:
        """The hop has left the tree. What it had told has been withdrawn."""

    @abstractmethod
    def subscriptions(self) -> Iterable[Row | None]:
        """Yield those that lead to another broker, and None for each entry that gives no row.

        The tables may change between two rows, so this and `advertisements` iterate over copies.
        """

    def enter(self, tree: Tree, hops: Mapping[int, Hop]) -> None:  # noqa: B027
        """A new epoch has begun. `hops` are those of the tree, by link."""

    def advertisements(self) -> Iterable[Row]:
        return ()

    def may_be_wanted(self, topic: str) -> bool:
        """For one of the broker's own topics. False only if no other broker has a subscriber for it."""
        return True

    def reaches(self, client: str, bloom: bytes) -> bool:
        """Whether a message may go on to this local client, if it matches."""
        return True

    def status(self) -> dict[str, Any]:
        return {}
