"""A simulated worker is a member of a group, and takes some time for each message."""

from collections.abc import Callable
from typing import Any

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.client.message import Gap, Message
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.network import Network


class Worker:
    def __init__(
        self,
        network: Network,
        client: SimulatedClient,
        pattern: str,
        options: GroupOptions,
        seconds_each: float = 0.0,
        **keywords: Any,
    ) -> None:
        self.client = client
        self.seconds_each = seconds_each
        self.taken: list[Message] = []
        self.done: list[Message] = []
        # It is called when a message's time is over, and returns whether the work has succeeded.
        self.finish: Callable[[Message], bool] = self._acknowledge
        self.subscribed = client.node.subscriber.subscribe(
            [pattern], "wait", network.now, group_options=options, **keywords
        )
        self._network = network
        self._is_manual = options.ack == "manual"
        self._current: Message | None = None
        self._busy_until = 0.0
        client.host.before_poll = self._work
        network.wake(client.host)

    @property
    def is_answered(self) -> bool:
        return self.subscribed.confirmed_at is not None or self.subscribed.failure is not None

    @property
    def gaps(self) -> list[Gap]:
        return list(self.subscribed.inbox.gaps)

    def leave(self) -> None:
        self.client.host.before_poll = lambda: None
        self.client.outcome(self.client.node.subscriber.unsubscribe(self.subscribed, self._network.now))
        self.client.close()

    def kill(self) -> None:
        self._network.kill(self.client.host, closes_port=True)

    def _acknowledge(self, message: Message) -> bool:
        if self._is_manual:
            message.ack()
        return True

    def _work(self) -> None:
        network, inbox, consumer = self._network, self.subscribed.inbox, self.subscribed.consumer
        assert consumer
        self.client.node.changed.clear()
        while network.now >= self._busy_until:
            message, self._current = self._current, None
            if message and self.finish(message):
                self.done.append(message)
            if not network.is_alive(self.client.host):
                return
            consumer.on_done(network.now)
            if not inbox.advance(network.now, network.now):
                return
            self._current = next(inbox.ready)
            self.taken.append(self._current)
            if self.seconds_each:
                self._busy_until = network.now + self.seconds_each
                network.at(self._busy_until, lambda: network.wake(self.client.host))
