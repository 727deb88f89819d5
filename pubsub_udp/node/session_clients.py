"""Runs the native clients of a member's MQTT sessions on the broker's own socket."""

from collections.abc import Iterator
from typing import Protocol

from pubsub_udp.broker.frontends.mqtt.context import MqttContext
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.transport.node import NEVER, Address, Path, Transmit, same_address
from pubsub_udp.wire.datagram import connection_of, directions, flags_of, segments
from pubsub_udp.wire.header import FROM_LISTENER

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class SessionClient(Protocol):
    node: WindowedClient

    def poll(self, now: float) -> None: ...

    def on_received(self) -> None: ...


class SessionClients:
    def __init__(self, context: MqttContext, address: Address, window: int) -> None:
        self.seed = (_LOOPBACK_FOR.get(address[0], address[0]), *address[1:])  # Each calls this member first.
        self.window = window
        self.random = context.core.context.random
        self.settings = context.settings
        self.ids: dict[SessionClient, set[int]] = {}  # the ids of each client's connections and handshakes
        self._scheduler = context.scheduler
        self._by_id: dict[int, list[SessionClient]] = {}  # Two members may happen to assign the same id.
        self._transmits: list[Transmit] = []

    def wake(self, client: SessionClient) -> None:
        self._scheduler.wake(client)

    def run(self, client: SessionClient, until: float | None, now: float) -> None:
        """Poll the client's node, and keep what it sends for `take_transmits`."""
        transmits = client.node.poll(now)
        self._transmits += transmits
        self._index(client)
        self._scheduler.wake_at(client, min(client.node.deadline(), NEVER if until is None else until))

    def remove(self, client: SessionClient) -> None:
        self._set_ids(client, set())
        self.ids.pop(client)
        self._scheduler.cancel_timer(client)

    def take_transmits(self) -> Iterator[Transmit]:
        transmits, self._transmits = self._transmits, []
        return iter(transmits)

    def take_own(self, data: bytes, segment_size: int, path: Path, now: float) -> bytes:
        """Give the clients their datagrams from one read, and return the others, which are the broker's."""
        if FROM_LISTENER not in directions(data, segment_size):
            return data
        return b"".join([each for each in segments(data, segment_size) if not self._receive(each, path, now)])

    def _receive(self, datagram: bytes, path: Path, now: float) -> bool:
        if not flags_of(datagram) & FROM_LISTENER:
            return False
        connection_id = connection_of(datagram)
        for client in self._by_id.get(connection_id, ()):
            dialers = (
                each.dialer for each in client.node.pool.all if each.dialer.connection_id == connection_id
            )
            if any(same_address(address, path.remote) for dialer in dialers for address in dialer.addresses):
                client.node.receive(datagram, len(datagram), path, now)
                self._index(client)
                client.on_received()
                return True
        return False

    def _index(self, client: SessionClient) -> None:
        ids = {each.dialer.connection_id for each in client.node.pool.all}
        self._set_ids(client, {each for each in ids if each is not None})

    def _set_ids(self, client: SessionClient, ids: set[int]) -> None:
        before, self.ids[client] = self.ids.get(client, set()), ids
        for connection_id in before - ids:
            self._by_id[connection_id].remove(client)
            if not self._by_id[connection_id]:
                del self._by_id[connection_id]
        for connection_id in ids - before:
            self._by_id.setdefault(connection_id, []).append(client)
