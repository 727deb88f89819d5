"""What the clients of both dialects have in common, and all that the runtime asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pubsub_udp.client.checks import check_history
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.publisher import Publisher
from pubsub_udp.client.requests import Pending, Requests
from pubsub_udp.client.setback import Setback
from pubsub_udp.client.subscriber import Subscriber
from pubsub_udp.errors import PubSubError
from pubsub_udp.transport.endpoint import Drops
from pubsub_udp.transport.node import Log, Node
from pubsub_udp.wire.control import DEFAULT_HISTORY, Creation

if TYPE_CHECKING:
    from pubsub_udp.client.windowed import WindowedClient


class ClientNode(Node, ABC):
    publisher: Publisher
    subscriber: Subscriber
    drops: Drops

    def __init__(self, log: Log | None = None) -> None:
        self.changed: set[object] = set()  # the parts that someone may be waiting on; the runtime empties it
        self.setback = Setback(log)
        self.requests = Requests(self.changed, self.setback)
        self.failure: PubSubError | None = None  # set when the client has stopped for good
        self.on_ack: Callable[[Acknowledgement], object] | None = None
        self.port_closed = False  # the network says that nothing listens where we call
        self.has_been_answered = False

    @property
    @abstractmethod
    def is_connected(self) -> bool: ...

    @property
    @abstractmethod
    def is_closed(self) -> bool: ...

    @property
    def has_news(self) -> bool:
        """Whether consuming messages has left something to tell the broker."""
        return False

    def hurry(self) -> None:
        """The next poll is the last before closing, so nothing is to wait for a later one."""
        return

    @abstractmethod
    def close(self, now: float, failed: bool = False) -> None: ...

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self.port_closed = True

    def statistics(self) -> dict[str, Any]:
        of_a_connection = ("broker", "rtt_ms", "datagrams_sent", "datagrams_lost", "datagrams_received")
        return {"connected": self.is_connected, **dict.fromkeys(of_a_connection), **asdict(self.drops)}

    def why_silent(self) -> str:
        return "nothing listens there" if self.port_closed else "it does not answer"

    def advice(self) -> str:
        if self.has_been_answered and not self.port_closed:
            return "it answered earlier, so check the link and the broker, or allow a longer time-out"
        return "start one with `pubsub-udp broker`, or check the address"

    def create_topic(self, name: str, now: float, history: int | None = None) -> Pending:
        self.publisher.check_topic(name)
        if history is not None:
            self.windowed("history")
            check_history(history)
        depth = DEFAULT_HISTORY if history is None else history
        return self.requests.submit(lambda request, _: Creation(name, request, history=depth), [name], now)

    @abstractmethod
    def windowed(self, wish: str) -> "WindowedClient":
        """This client, for what only the windowed dialect can do. A classic one refuses the wish."""
