"""`WindowedClient` is the client of the windowed dialect.

It joins a connection pool to the publisher, the subscriber, the advertiser and the command server. Those
parts outlive connections. After a reconnection or a change of the ring, each sends its state to the brokers
that may lack it, and the publisher resends what was not confirmed.
"""

import sys
from collections.abc import Callable, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, Final, Self

from pubsub_udp.arguments import Unchecked
from pubsub_udp.client.advertiser import Advertiser
from pubsub_udp.client.base_publisher import AnyPublisher
from pubsub_udp.client.checks import check_history
from pubsub_udp.client.connection_pool import BrokerConnection, ConnectionPool
from pubsub_udp.client.groups.dead_letters import DeadLetters
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.outcomes import explain_close
from pubsub_udp.client.publisher import Publisher
from pubsub_udp.client.reachability import Reachability
from pubsub_udp.client.requests import Members, PendingRequest, Requests, RequestTarget
from pubsub_udp.client.server import Server
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.statistics import statistics_of
from pubsub_udp.client.subscriber import Subscriber
from pubsub_udp.client.unavailability import UnavailabilityTracker
from pubsub_udp.errors import MessageTooLarge, PubSubError
from pubsub_udp.matching.names import check_topic
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.credit import FIRST_CREDIT
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.link_options import REPAIR_MODES
from pubsub_udp.transport.node import NEVER, Address, Logger, Path, SendError, Transmit, format_address
from pubsub_udp.transport.records import Incoming, Record
from pubsub_udp.wire import control
from pubsub_udp.wire.control import COMMAND, MAX_WILL, OUTCOME, Close, Code, Command, Will
from pubsub_udp.wire.deadlines import ttl_until
from pubsub_udp.wire.handshake import Repair, Rts
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind
from pubsub_udp.wire.reasons import refusal_text

if TYPE_CHECKING:
    from pubsub_udp.client.spool.publisher import Spool, SpooledPublisher

# A busy publisher's other topics wait for the next poll, and meanwhile gather into larger batches.
STEPS_PER_POLL: Final = 24


class WindowedClient:
    def __init__(
        self,
        settings: ClientSettings,
        brokers: Destination | Sequence[Address],
        window: int,
        random: Random,
        log: Logger,
        spool: "Spool | None" = None,
        publisher: Publisher | None = None,
    ) -> None:
        """`window` is how many datagrams the socket can hold. A `publisher` replaces the usual one."""
        self.brokers = Destination.of(brokers)
        self.reachability = Reachability(self.brokers, log)
        self.changed: set[object] = set()
        self.unavailability = UnavailabilityTracker(log)
        self.requests = Requests(self.changed, self.unavailability)
        self.failure: PubSubError | None = None
        self.refusal: Close | None = None  # This is why a broker has refused the client for good.
        self.key_refusal: PubSubError | None = None
        self._key_refusal_code: int | None = None
        self.on_ack: Callable[[Acknowledgement], object] | None = None
        keepalive_ms = round(settings.keepalive * 1000)
        rts = Rts(settings.name, random.getrandbits(64), keepalive_ms, FIRST_CREDIT, window, settings.mtu)
        rts = rts._replace(
            nice=settings.nice,
            capabilities=settings.capabilities,
            repair=REPAIR_MODES[settings.repair] if settings.repair else Repair.UNSPECIFIED,
            metered=settings.link == "metered",
        )
        self.pool = self.requests.pool = ConnectionPool(
            self.brokers, rts, self, random, settings.secret, outlasts_key_refusals=spool is not None
        )
        self.drops = self.pool.drops
        self.spool: SpooledPublisher | None = None
        if spool:
            # Other clients start faster without this import.
            from pubsub_udp.client.spool import publisher as spooled

            self.spool = spooled.SpooledPublisher(settings, spool, self.requests, random, self.changed, log)
        self.publisher: AnyPublisher = (
            self.spool or publisher or Publisher(settings.name, random, self.changed)
        )
        self.publisher.connection_for = self._connection_for
        self.subscriber = Subscriber(self.requests, self.changed, log)
        self.subscriber.dead_letters_for = lambda topic: DeadLetters(topic, self.publisher, log)
        self.advertiser = Advertiser(self.requests, self.publisher)
        self.server = Server(self.requests, self.changed)
        self._will: Will | None = None
        self._name = settings.name
        self._log = log
        self._closing = False
        self._has_lost_connection = False
        self._polled_at = 0.0
        self._readiness_request: PendingRequest | None = None

    @property
    def is_connected(self) -> bool:
        return bool(self.pool.connected)

    @property
    def is_closed(self) -> bool:
        return all(broker.dialer.finished for broker in self.pool.all)

    @property
    def has_output(self) -> bool:
        return any(broker.dialer.has_work for broker in self.pool.all)

    def unthrottle(self) -> None:
        for broker in self.pool.all:
            if broker.connection:
                broker.connection.outbound.steps_per_poll = sys.maxsize

    def close(self, now: float, failed: bool = False) -> None:
        self._closing = True
        if self.spool:
            self.spool.close(now)
        self.pool.close(Code.FAILED if failed else Code.OK, now)

    def windowed(self, feature: str) -> Self:
        return self

    def create_topic(self, name: Unchecked, now: float, history: Unchecked = None) -> PendingRequest:
        check_topic(name)
        if history is not None:
            check_history(history)
        return self.requests.create_topic(name, history, now)

    def command(self, name: str, argument: bytes, now: float, deadline: float = NEVER) -> PendingRequest:
        """Submit a command, which must not be started after the deadline."""
        pending = self.requests.submit(
            lambda request, now: Command(request, name, argument, ttl_until(deadline, now)),
            _target_of(name, argument),
            now,
        )
        pending.may_repeat = name.startswith("$")
        pending.is_removal = name in (control.DROP_TOPIC, control.DELETE_DURABLE, control.EVICT)
        pending.failure_is_final = name not in (control.DROP_TOPIC, control.DELETE_DURABLE)
        pending.is_for_one_view = name in (control.LIST_TOPICS, control.LIST_DURABLE, control.DELETE_DURABLE)
        return pending

    def leave_will(self, topic: Unchecked, payload: bytes, now: float) -> PendingRequest:
        check_topic(topic)
        if len(payload) > MAX_WILL:
            raise MessageTooLarge(f"the last will has {len(payload):,} bytes; the limit is 64 KiB")
        will = self._will = Will(0, topic, payload)
        return self.requests.submit(lambda request, _: will._replace(request=request), [topic], now)

    def statistics(self) -> dict[str, Any]:
        connection = next((broker.connection for broker in self.requests.targets(Members.ANY)), None)
        return statistics_of(self.is_connected, self.drops, connection)

    def why_silent(self) -> str:
        if silent := self._silent_member():
            refusal, errors = silent.dialer.last_refusal, self.reachability.send_errors.of(silent.addresses)
            problem = f"cannot be reached: {errors[0].problem.reason}" if errors else "does not answer"
            if refusal:
                problem = f"refuses us: {refusal_text(refusal.code)}"
            return f"the ring's member at {format_address(silent.addresses[0])} {problem}"
        refusal = self.pool.first.dialer.last_refusal
        if refusal is None:
            return self.reachability.why_silent(self._unanswered_addresses())
        lookups = [each.reason for each in self.brokers.lookup_problems]
        return "; ".join([str(explain_close(Close(refusal.code), self._name)), *lookups])

    def advice(self) -> str:
        return self.reachability.advice(self._unanswered_addresses())

    def _silent_member(self) -> BrokerConnection | None:
        """Return the connection to a ring member that is out of reach while another one is connected."""
        return (
            next((broker for broker in self.pool.all if not broker.connection), None)
            if self.pool.connected
            else None
        )

    def _unanswered_addresses(self) -> Sequence[Address]:
        """Return the addresses whose silence `why_silent` has to explain."""
        if silent := self._silent_member():
            return silent.addresses
        connected = [broker.addresses[0] for broker in self.pool.connected]
        return (
            [error.remote for error in self.reachability.send_errors.of(connected)]
            or connected[:1]
            or self.brokers.addresses
        )

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        reachability = self.reachability
        reachability.port_closed, reachability.has_been_answered = False, True
        if reachability.send_errors.by_address:
            reachability.send_errors.on_heard(path.remote)
        self.pool.receive(data, segment_size, path, now)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self.reachability.port_closed = True

    def send_failed(self, error: SendError, now: float) -> None:
        self.reachability.on_send_failed(error, now)

    def poll(self, now: float) -> list[Transmit]:
        self._polled_at = now
        if self.reachability.send_errors.by_address:
            self.reachability.send_errors.expire(now)
        if now >= self.unavailability.retry_at:
            self.unavailability.retry_at = NEVER
            self.requests.send_due(now)
            self.publisher.reroute(now)
        if self.subscriber.group_consumers or self.subscriber.poll_at < NEVER:
            self.subscriber.poll(now)
        if self.spool and not self._closing:
            self.spool.poll(now)
            self._note_key_refusal(self.spool.title)
            if self.spool.failure:
                self.failure = self.failure or self.spool.failure
                self.changed.add(self)
        if self.failure and not self._closing:
            self.close(now, failed=True)
        return self.pool.poll(now)

    def _note_key_refusal(self, spool_title: str) -> None:
        """A spooled client goes on recording and calling when its key is refused, so it has to say so."""
        if (code := self.pool.key_refusal) != self._key_refusal_code:
            self._key_refusal_code = code
            self.key_refusal = None if code is None else explain_close(Close(code), self._name)
            self.changed.add(self)
            if self.key_refusal:
                self._log.error("%s; messages wait in %s", self.key_refusal, spool_title)

    def deadline(self) -> float:
        due = min(self.pool.deadline(), min(self.unavailability.retry_at, self.subscriber.poll_at))
        if self.spool and not self._closing:
            due = min(due, self.spool.deadline)
        return max(self._polled_at, due)

    def is_listening(self) -> bool:
        return bool(self.subscriber.subscriptions or self.server.offers)

    def is_waiting(self, broker: BrokerConnection) -> bool:
        return any(stream.connection is broker.connection for stream in self.publisher.busy) or any(
            broker in pending.sent for pending in self.requests.pending.values()
        )

    def is_unavailable(self, now: float) -> bool:
        return self.unavailability.reason(now) is not None

    def ask_for_reason(self, now: float) -> None:
        if self._readiness_request is None or self._readiness_request.outcome:
            self._readiness_request = self.command(control.READY, b"", now)

    def on_connected(self, broker: BrokerConnection, connection: Connection, now: float) -> None:
        if self._has_lost_connection:
            self._log.info("connected again, to %s", format_address(connection.path.remote))
        self._has_lost_connection = False
        self.reachability.send_errors.on_connected(connection.path.remote)
        connection.outbound.steps_per_poll = STEPS_PER_POLL
        if self.on_ack:
            connection.outbound.on_record_acked = self._on_record_acked
        self.requests.send_due(now)
        self._register(lambda to: broker in self.requests.targets(to), now)

    def on_redirect(self, now: float) -> None:
        if self._has_lost_connection and self.pool.view:
            self._has_lost_connection = False
            self._log.info("going on with %s", ", ".join(each.name for each in self.pool.view.members))
        self.subscriber.on_redirect(now)
        self.requests.on_redirect(now)
        self._register(lambda to: True, now)

    def on_disconnected(self, broker: BrokerConnection, connection: Connection, now: float) -> None:
        if not self._closing:
            self._has_lost_connection = True
            peer = "the ring's member" if self.pool.view else "the broker"
            self._log.info("lost the connection to %s at %s", peer, format_address(connection.path.remote))
        self.requests.detach(broker, now)
        self.publisher.detach(connection)
        self.server.detach(connection)
        self.subscriber.detach(broker)
        self.changed.add(self)

    def on_refused(self, reason: Close) -> None:
        self.refusal = self.refusal or reason
        self.failure = self.failure or explain_close(reason, self._name)
        self.changed.add(self)

    def on_incoming(self, broker: BrokerConnection, incoming: Incoming, now: float) -> None:
        if (connection := broker.connection) is None:
            return
        if incoming.kind == Kind.MESSAGE:
            outcome = OUTCOME.decode(incoming.body)
            if not incoming.sequenced:
                self.publisher.on_outcome(connection, incoming.channel, outcome, now)
                if outcome.code == Code.UNAVAILABLE:
                    self.unavailability.note(outcome.text, now)
            elif incoming.channel == CONTROL_CHANNEL:
                self.requests.on_outcome(broker, outcome, now)
        elif incoming.sequenced:
            if incoming.channel != CONTROL_CHANNEL:
                self.subscriber.on_record(incoming, broker, connection, now)
            elif incoming.kind == Kind.COMMAND:
                self.server.on_command(COMMAND.decode(incoming.body), connection, incoming.born, now)

    def _register(self, is_affected: Callable[[RequestTarget], bool], now: float) -> None:
        """Send the subscriptions, advertisements, commands and last will again to the affected brokers."""
        self.subscriber.attach(is_affected, now)
        self.advertiser.attach(is_affected, now)
        self.publisher.reroute(now)
        self.server.attach(is_affected, now)
        if self._will and is_affected([self._will.topic]):
            self.leave_will(self._will.topic, self._will.payload, now)
        self.changed.add(self)

    def _connection_for(self, topic: str) -> Connection | None:
        broker = self.pool.broker_for(topic)
        return broker.connection if broker else None

    def _on_record_acked(self, record: Record, now: float) -> None:
        if self.on_ack and (record.channel == CONTROL_CHANNEL or record.kind == Kind.PUBLICATION):
            self.on_ack(Acknowledgement(Kind(record.kind).name, record.sequence, now - record.started_at))


def _target_of(command: str, argument: bytes) -> RequestTarget:
    if command == control.DROP_TOPIC:
        return [argument.decode(errors="replace")]
    if command in (control.LIST_TOPICS, control.EVICT, control.LIST_DURABLE, control.DELETE_DURABLE):
        return Members.ALL
    return Members.ANY if command.startswith("$") else [command]
