"""One run of one client, across its connections."""

from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.inlet import Inlet
from pubsub_udp.broker.requests import Requests
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import Log
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.control import CREATION, Close, Code, encode_outcome
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind

MAX_UNREAD_OUTCOMES: Final = 64 << 20  # bytes


class Session:
    def __init__(
        self,
        name: str,
        instance: int,
        session_id: int,
        exchange: Exchange,
        log: Log,
        on_left: Callable[["Session", float], None],
    ) -> None:
        self.name = name
        self.instance = instance
        self.session_id = session_id
        self.peer: Peer | None = None
        self.cookie_time = 0.0  # of its latest connection
        self.requests = Requests(name, exchange, log)
        self._exchange = exchange
        self._on_left = on_left
        self._inlets: dict[int, Inlet] = {}
        self._disconnected_at = 0.0

    @property
    def away_at(self) -> float:
        return self.peer.away_at if self.peer else self._disconnected_at

    def attach(self, peer: Peer) -> None:
        self.peer, self.cookie_time, peer.owner = peer, peer.cookie_time, self

    def detach(self, now: float) -> None:
        """Subscriptions go on queueing, and attach again one by one as the client asks for them."""
        if self.peer:
            self._disconnected_at = min(now, self.peer.away_at)
            self.peer.owner = None
            self.peer = None
        self._inlets.clear()
        for subscription in self.requests.subscriptions.values():
            subscription.detach(now)

    def end(self, now: float) -> None:
        self.detach(now)
        while self.requests.subscriptions:
            self._exchange.unsubscribe(self.requests.subscriptions.popitem()[1], now)

    def on_disconnected(self, close: Close | None, now: float) -> None:
        if close and close.code == Code.OK:
            for inlet in self._inlets.values():
                inlet.end_stream()
            self._on_left(self, now)
        else:
            self.detach(now)

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if self.peer is None or not incoming.sequenced:
            return
        connection, channel = self.peer.connection, incoming.channel
        inlet = self._inlets.get(channel)
        if channel == CONTROL_CHANNEL:
            self._answer(incoming, self.peer, now)
        elif incoming.kind == Kind.PUBLICATION:
            if inlet is None:
                connection.inbound.release(channel, cost(len(incoming.body)), now)
                raise MalformedPacket("a PUBLICATION is on a channel without a name")
            inlet.receive(incoming, now)
        elif incoming.kind == Kind.CREATION and inlet is None:
            topic = CREATION.decode(incoming.body).name
            self._inlets[channel] = Inlet(topic, self.name, channel, connection, self._exchange)
        elif incoming.kind == Kind.END and inlet:
            self._inlets.pop(channel).end_stream()

    def _answer(self, incoming: Incoming, peer: Peer, now: float) -> None:
        connection = peer.connection
        if connection.outbound.control_queue.undelivered_cost > MAX_UNREAD_OUTCOMES:
            connection.close(Code.LIMIT, now, "too many outcomes are unacknowledged")
        elif outcome := self.requests.handle(incoming, peer, now):
            connection.send_control(Kind.MESSAGE, encode_outcome(outcome), now)
