"""What the clients of both dialects have in common, and all that the runtime asks of them."""

from abc import ABC, abstractmethod

from pubsub_udp.client.publisher import Publisher
from pubsub_udp.client.requests import Pending, Requests
from pubsub_udp.client.subscriber import Subscriber
from pubsub_udp.errors import PubSubError
from pubsub_udp.transport.endpoint import Drops
from pubsub_udp.transport.node import Node
from pubsub_udp.wire.control import Command, Creation


class ClientNode(Node, ABC):
    publisher: Publisher
    subscriber: Subscriber
    drops: Drops

    def __init__(self) -> None:
        self.changed: set[object] = set()  # the parts that someone may be waiting on; the runtime empties it
        self.requests = Requests(self.changed)
        self.failure: PubSubError | None = None  # set when the client has stopped for good
        self.port_closed = False  # the network says that nothing listens where we call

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

    @abstractmethod
    def close(self, now: float) -> None: ...

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self.port_closed = True

    def why_silent(self) -> str:
        return "nothing listens there" if self.port_closed else "it does not answer"

    def create_topic(self, name: str, now: float) -> Pending:
        self.publisher.check_topic(name)
        return self.requests.submit(lambda request, _: Creation(name, request), now)

    def command(self, name: str, argument: bytes, now: float) -> Pending:
        return self.requests.submit(lambda request, _: Command(request, name, argument), now)
