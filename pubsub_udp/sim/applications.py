"""Simulated clients run these small applications, which publish and record what they get."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.node import ClientNode
from pubsub_udp.client.requests import PendingRequest
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.sim.network import Network
from pubsub_udp.transport.node import Address
from pubsub_udp.wire.control import Outcome


class Reader:
    """A reader consumes one subscription, and keeps its messages."""

    def __init__(self, subscribed: SubscriptionState) -> None:
        self.subscribed = subscribed
        self.messages: list[Message] = []
        self.arrival_times: list[float] = []
        self.appetite: float = float("inf")  # how many more messages it will take

    @property
    def is_answered(self) -> bool:
        return self.subscribed.request is not None and self.subscribed.request.outcome is not None

    @property
    def payloads(self) -> list[bytes]:
        return [message.payload for message in self.messages]

    @property
    def gaps(self) -> list[Gap]:
        return list(self.subscribed.inbox.gaps)

    @property
    def missed(self) -> int:
        return self.subscribed.inbox.missed

    def read(self, now: float) -> None:
        inbox, consumer = self.subscribed.inbox, self.subscribed.consumer
        while inbox.advance(now, now) and self.appetite >= 1:
            count = int(min(self.appetite, inbox.ready_count))
            self.messages += [next(inbox.ready) for _ in range(count)]
            self.arrival_times += [now] * count
            self.appetite -= count
            if consumer:
                consumer.on_taken(self.messages[-1])
        if consumer:
            consumer.on_done(now)


class SimulatedClient:
    def __init__(self, network: Network, node: ClientNode, address: Address) -> None:
        self.node = node
        self.host = network.add(node, address)
        self.host.before_poll = self._take_turn
        self.unpublished: deque[tuple[str, bytes, dict[str, Any]]] = deque()
        self._network = network
        self._readers: list[Reader] = []

    @property
    def is_flushed(self) -> bool:
        return not self.unpublished and not self.node.publisher.busy

    def publish(self, topic: str, payloads: Iterable[bytes], **options: Any) -> None:
        """Publish the payloads as fast as the window allows, while the network runs."""
        self.unpublished += ((topic, payload, {"attributes": None, **options}) for payload in payloads)
        self._network.wake(self.host)

    def subscribe(self, *patterns: str, overflow: str = "wait", wait: bool = True, **options: Any) -> Reader:
        """Subscribe and, if `wait` is set, run the network until the broker has answered."""
        reader = Reader(self.node.subscriber.subscribe(patterns, overflow, self._network.now, **options))
        self._readers.append(reader)
        if wait:
            self._network.run_until(lambda: reader.is_answered)
        self._network.wake(self.host)
        return reader

    def unsubscribe(self, reader: Reader) -> PendingRequest:
        self._readers.remove(reader)
        self._network.wake(self.host)
        return self.node.subscriber.unsubscribe(reader.subscribed, self._network.now)

    def outcome(self, pending: PendingRequest) -> Outcome | None:
        self._network.run_until(lambda: pending.outcome)
        return pending.outcome

    def close(self) -> None:
        self.node.close(self._network.now)
        self._network.run_until(lambda: self.node.is_closed)
        self._network.kill(self.host)

    def _take_turn(self) -> None:
        now = self._network.now
        self.node.changed.clear()
        while self.unpublished:
            topic, payload, options = self.unpublished[0]
            if not self.node.publisher.publish(topic, payload, now=now, **options):
                break
            self.unpublished.popleft()
        for reader in self._readers:
            reader.read(now)
