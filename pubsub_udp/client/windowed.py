"""The client of the windowed dialect."""

from collections.abc import Sequence
from random import Random
from typing import Any, Self

from pubsub_udp.client.advertiser import Advertiser
from pubsub_udp.client.base import ClientNode
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.outcomes import explain_close
from pubsub_udp.client.publisher import Publisher
from pubsub_udp.client.requests import Pending
from pubsub_udp.client.server import Server
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.subscriber import Subscriber
from pubsub_udp.errors import MessageTooLarge
from pubsub_udp.matching.names import check_topic
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.credit import FIRST_CREDIT
from pubsub_udp.transport.dialer import Dialer
from pubsub_udp.transport.node import Address, Log, Path, Transmit, format_address
from pubsub_udp.transport.records import Incoming, Record
from pubsub_udp.wire.control import COMMAND, MAX_WILL, Close, Code, Command, Will, decode_outcome
from pubsub_udp.wire.handshake import Cts, Rts
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind


class WindowedClient(ClientNode):
    def __init__(
        self, settings: ClientSettings, brokers: Sequence[Address], window: int, random: Random, log: Log
    ) -> None:
        """`window` is how many datagrams the socket can hold."""
        super().__init__()
        keepalive_ms = round(settings.keepalive * 1000)
        rts = Rts(settings.name, random.getrandbits(64), keepalive_ms, FIRST_CREDIT, window, settings.mtu)
        self.dialer = Dialer(brokers, rts._replace(nice=settings.nice), self, random)
        self.drops = self.dialer.drops
        self.publisher = Publisher(settings.name, random, self.changed)
        self.subscriber = Subscriber(self.requests, self.changed)
        self.advertiser = Advertiser(self.requests, self.publisher)
        self.server = Server(self.requests, self.changed)
        self._will: Will | None = None
        self._name = settings.name
        self._log = log
        self._closing = False
        self._was_connected = False

    @property
    def is_connected(self) -> bool:
        return self.dialer.connection is not None

    @property
    def is_closed(self) -> bool:
        return self.dialer.finished

    @property
    def has_news(self) -> bool:
        connection = self.dialer.connection
        return connection is not None and bool(connection.outbound.due_notices)

    def close(self, now: float, failed: bool = False) -> None:
        self._closing = True
        self.dialer.close(Code.FAILED if failed else Code.OK, now)

    def windowed(self, wish: str) -> Self:
        return self

    def command(self, name: str, argument: bytes, now: float) -> Pending:
        pending = self.requests.submit(lambda request, _: Command(request, name, argument), now)
        pending.may_repeat = name.startswith("$")
        return pending

    def leave_will(self, topic: str, payload: bytes, now: float) -> Pending:
        check_topic(topic)
        if len(payload) > MAX_WILL:
            raise MessageTooLarge(f"the last will has {len(payload):,} bytes; the limit is 64 KiB")
        will = self._will = Will(0, topic, payload)
        return self.requests.submit(lambda request, _: will._replace(request=request), now)

    def statistics(self) -> dict[str, Any]:
        connection = self.dialer.connection
        if connection is None:
            return super().statistics()
        return super().statistics() | {
            "broker": format_address(connection.path.remote),
            "rtt_ms": round(connection.rtt.smoothed * 1000, 3),
            "datagrams_sent": connection.recovery.next_number - 1,
            "datagrams_lost": connection.recovery.lost,
            "datagrams_received": connection.received.received,
        }

    def why_silent(self) -> str:
        refusal = self.dialer.last_refusal
        return (
            super().why_silent() if refusal is None else str(explain_close(Close(refusal.code), self._name))
        )

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        self.port_closed = False
        self.dialer.receive(data, segment_size, path, now)

    def poll(self, now: float) -> list[Transmit]:
        return self.dialer.poll(now)

    def deadline(self) -> float:
        return self.dialer.deadline()

    def on_connected(self, connection: Connection, answer: Cts, now: float) -> None:
        if self._was_connected:
            self._log.info("connected again, to %s", format_address(connection.path.remote))
        self._was_connected = True
        self.requests.attach(connection, now)
        self.subscriber.attach(answer, now)
        self.advertiser.attach(now)
        self.publisher.attach(connection, now)
        self.server.attach(now)
        if self._will:
            self.leave_will(self._will.topic, self._will.payload, now)
        if self.on_ack:
            connection.outbound.on_record_acked = self._on_record_acked
        self.changed.add(self)

    def on_disconnected(self, now: float) -> None:
        if not self._closing:
            self._log.info("lost the connection to the broker")
        self.requests.detach(now)
        self.publisher.detach()
        self.changed.add(self)

    def on_refused(self, reason: Close) -> None:
        self.failure = explain_close(reason, self._name)
        self.changed.add(self)

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if incoming.kind == Kind.MESSAGE:
            outcome = decode_outcome(incoming.body)
            if not incoming.sequenced:
                self.publisher.on_outcome(incoming.channel, outcome, now)
            elif incoming.channel == CONTROL_CHANNEL:
                self.requests.on_outcome(outcome, now)
        elif incoming.sequenced and (connection := self.dialer.connection):
            if incoming.channel != CONTROL_CHANNEL:
                self.subscriber.on_record(incoming, connection, now)
            elif incoming.kind == Kind.COMMAND:
                self.server.on_command(COMMAND.decode(incoming.body), connection, now)

    def _on_record_acked(self, record: Record, now: float) -> None:
        if self.on_ack and (record.channel == CONTROL_CHANNEL or record.kind == Kind.PUBLICATION):
            self.on_ack(Acknowledgement(Kind(record.kind).name, record.sequence, now - record.started_at))
