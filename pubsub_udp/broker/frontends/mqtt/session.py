"""Runs one connection's part of an MQTT session, until its record is saved and its will is settled.

A client identifier has one such part at a time. A new connection waits until the one before has finished, and
then goes on from the saved record, exactly as it would after a restart or at another member of a ring.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from math import ceil
from typing import Final

from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.broker.frontends.mqtt.backend import NewBackend
from pubsub_udp.broker.frontends.mqtt.codes import ending_for, reason_for
from pubsub_udp.broker.frontends.mqtt.connection import MAX_PACKET, MqttConnection
from pubsub_udp.broker.frontends.mqtt.context import RETRY_INTERVAL, MqttContext
from pubsub_udp.broker.frontends.mqtt.deliveries import Deliveries
from pubsub_udp.broker.frontends.mqtt.publications import (
    RECEIVE_MAXIMUM,
    TOPIC_ALIAS_MAXIMUM,
    Publications,
)
from pubsub_udp.broker.frontends.mqtt.ready_queues import ReadyQueues
from pubsub_udp.broker.frontends.mqtt.state import (
    NEVER_EXPIRES,
    FilterRecord,
    SessionRecord,
    SessionState,
    decode_record,
)
from pubsub_udp.broker.frontends.mqtt.subscriptions import Subscriptions
from pubsub_udp.broker.frontends.mqtt.will import PendingWill
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import (
    FIRST_BYTE,
    V5,
    PacketType,
    decode_filter_request,
    decode_packet_id,
    decode_reason,
    encode_packet,
)
from pubsub_udp.wire.mqtt.properties import (
    OF_ACKNOWLEDGEMENT,
    OF_DISCONNECT,
    Property,
    decode_properties,
    encode_property,
)
from pubsub_udp.wire.mqtt.reasons import Reason, malformed, protocol_error

LEAVE_TIME: Final = 30.0  # A client that has left gets so long for its last messages and its record.
# These are the reasons that `$clients/NAME` gives. Any other ending is "failed".
_DEPARTURES: Final = {
    None: "gone",
    Reason.KEEP_ALIVE_TIMEOUT: "gone",
    Reason.SUCCESS: "closed",
    Reason.SESSION_TAKEN_OVER: "replaced",
    Reason.SERVER_SHUTTING_DOWN: "unavailable",
}
_PUBLISH: Final = int(PacketType.PUBLISH)
_ACKNOWLEDGEMENTS: Final = {
    FIRST_BYTE[each] for each in (PacketType.PUBACK, PacketType.PUBREC, PacketType.PUBREL, PacketType.PUBCOMP)
}
_PINGRESP: Final = encode_packet(PacketType.PINGRESP)
_OUR_LIMITS: Final = (
    encode_property(Property.RECEIVE_MAXIMUM, RECEIVE_MAXIMUM)
    + encode_property(Property.TOPIC_ALIAS_MAXIMUM, TOPIC_ALIAS_MAXIMUM)
    + encode_property(Property.MAXIMUM_PACKET_SIZE, MAX_PACKET)
)


class _Stage(Enum):
    WAITING = auto()  # for the connection before it
    OPENING = auto()
    OPEN = auto()
    LEAVING = auto()  # Its last messages are being published.
    SAVED = auto()  # Only the record's writing and the will remain.
    FINISHED = auto()


class MqttSession:
    # These four are made once the record is here.
    _state: SessionState
    _publications: Publications
    _subscriptions: Subscriptions
    _deliveries: Deliveries

    def __init__(
        self,
        context: MqttContext,
        connection: MqttConnection,
        connect: Connect,
        session: Session,
        new_backend: NewBackend,
        on_finished: Callable[["MqttSession"], None],
    ) -> None:
        self.connection = connection
        self.identity = session.key_name, session.name
        self.address = connection.address
        self.sink = self
        self.predecessor: MqttSession | None = None
        self.successor: MqttSession | None = None
        self._context = context
        self._connect = connect
        self._session = session
        self._backend = new_backend(session, self)
        self._on_finished = on_finished
        self._ready = ReadyQueues()
        self._progress_seen: dict[int, int] = {}  # by subscription
        self._stage = _Stage.WAITING
        self._has_record = False
        self._ending: Reason | None = None
        self._will = PendingWill(connect.will, session, context.core.context)
        self._give_up_at = NEVER

    @property
    def last_heard(self) -> float:
        return self.connection.last_heard

    def wake(self) -> None:
        self._context.scheduler.due[self] = None

    def hand_over(self, successor: "MqttSession", now: float) -> None:
        """Make way for a new connection. One that is lost first passes on the packets that it still has."""
        self.successor, successor.predecessor = successor, self
        if not self.connection.is_lost:
            self.connection.close(*ending_for(Code.REPLACED), now)
        self.wake()

    def on_shutdown(self, now: float) -> None:
        """Publish the will at once, even if it has a delay, since the broker is about to stop."""
        if self.connection.is_accepted and self._ending != Reason.SUCCESS:
            self._publish_will(now)
        self.wake()

    # The connection calls these.

    @property
    def takes_packets(self) -> bool:
        if not self.connection.is_accepted:
            return False
        return not (self._publications.is_busy or self._state.is_busy or self._backend.is_busy)

    def unavailable_reason(self, now: float) -> str | None:
        return self._backend.unavailable_reason(now)

    def on_packet(self, first_byte: int, body: bytes, now: float) -> None:
        kind, version = first_byte >> 4, self.connection.version
        if self._state.record.last_loss is None and self.connection.has_input_since_connack:
            self._state.note_present(self._context.core.log.recovery.last_loss, now)
        if kind == _PUBLISH:
            self._publications.on_publish(first_byte, body, now)
        elif first_byte in _ACKNOWLEDGEMENTS:
            self._on_acknowledgement(kind, body, now)
        else:
            self._publications.flush(now)
            if first_byte == FIRST_BYTE[PacketType.SUBSCRIBE]:
                self._subscriptions.on_subscribe(decode_filter_request(version, body, True), now)
            elif first_byte == FIRST_BYTE[PacketType.UNSUBSCRIBE]:
                self._subscriptions.on_unsubscribe(decode_filter_request(version, body, False), now)
            elif first_byte == FIRST_BYTE[PacketType.PINGREQ] and not body:
                self.connection.send(_PINGRESP, now)
            elif first_byte == FIRST_BYTE[PacketType.DISCONNECT]:
                self._on_disconnect(body, now)
            elif kind and first_byte in FIRST_BYTE.values() and kind != PacketType.PINGREQ:
                raise protocol_error(f"a client may not send a {PacketType(kind).name} here")
            else:
                raise malformed(f"a packet of {len(body):,} bytes begins with {first_byte:#04x}")

    def after_packets(self, now: float) -> None:
        if self._stage == _Stage.OPEN:
            self._publications.flush(now)
        self.wake()

    def on_closed(self, reason: Reason | None, now: float) -> None:
        """Leave the rest to `poll`, since the core may be in the middle of a call."""
        self._ending = reason
        self.wake()

    # The backend calls these, and the core those of `Sink`.

    def on_opened(self, encoded: bytes, now: float) -> None:
        if self.connection.is_closed:
            return
        earlier, connect = decode_record(encoded) if encoded else None, self._connect
        core, last_loss = self._context.core, self._context.core.log.recovery.last_loss
        if earlier and not connect.clean_start:
            # After a loss the subscriptions go on, but the client hears that it has to start afresh.
            record, is_present = earlier, earlier.last_loss == last_loss
            if not is_present:
                record.forget_exchanges()
        else:
            record = SessionRecord(core.context.random.getrandbits(64), earlier.last_number if earlier else 0)
            is_present = False
        # A client that asks for a clean start knows that it has no session, even without the CONNACK.
        record.last_loss = last_loss if is_present or connect.clean_start else None
        self._has_record = bool(encoded)
        self._build(record, self.expiry)
        for subscription in earlier.filters.values() if earlier and earlier is not record else ():
            self._subscriptions.discard(subscription, True, now)
        accept = partial(self._accept, is_present)
        if self._has_record and not self._state.is_stored:  # A crash must not bring that session back.
            self._backend.save(b"", None, partial(self._on_old_record_removed, is_present), now)
        elif is_present:
            self._state.save_soon(now)  # This renews the record's time to live.
            accept(now)
        else:
            self._state.when_saved(accept, now)
        self.wake()

    def on_expelled(self, code: Code, now: float) -> None:
        if code in (Code.WRONG_KEY, Code.DENIED):
            self._will.cancel()
        self.connection.close(*ending_for(code), now)
        self.wake()

    def offer(self, queue: DeliveryQueue) -> None:
        self._ready.add(queue)
        self._context.scheduler.due[self] = None

    def withdraw(self, queue: DeliveryQueue, now: float) -> None:
        self._ready.remove(queue)
        self._progress_seen.pop(queue.subscription, None)
        self._deliveries.withdraw(queue)

    def is_responsive(self, now: float) -> bool:
        return not self.connection.is_closed and not self.connection.is_lost

    def has_made_room(self, queues: Iterable[DeliveryQueue]) -> bool:
        """Return whether the client has made any progress, since all its queues share one connection."""
        number = next((each.subscription for each in queues), 0)
        seen, self._progress_seen[number] = self._progress_seen.get(number, 0), self._deliveries.progress
        return self._deliveries.progress > seen

    def poll(self, now: float) -> None:
        if self._stage == _Stage.WAITING and not self.predecessor and not self.connection.is_closed:
            self._stage = _Stage.OPENING
            self._backend.open(now)
        if not self.connection.is_closed:
            if self._stage == _Stage.OPEN:
                self._serve(now)
        elif self._stage in (_Stage.WAITING, _Stage.OPENING):
            self._backend.leave("gone", NEVER, now)
            if not self.predecessor:
                self._finish(now)
        elif self._stage != _Stage.FINISHED:
            self._shut_down(now)

    @property
    def expiry(self) -> int:
        """Return the expiry that the CONNECT gives the session. The operator may shorten an endless one."""
        if self.connection.version == V5:
            return self._granted(self._connect.properties.get(Property.SESSION_EXPIRY, 0))
        return 0 if self._connect.clean_start else self._granted(NEVER_EXPIRES)

    def _granted(self, expiry: int) -> int:
        longest = self._context.settings.durable_expiry
        return ceil(min(longest, expiry)) if longest and expiry == NEVER_EXPIRES else expiry

    def _build(self, record: SessionRecord, expiry: int) -> None:
        context, connection, backend, name = self._context, self.connection, self._backend, self._session.name
        state = self._state = SessionState(record, expiry, backend, self._on_saved)
        self._publications = Publications(context, connection, self._session, state, backend)
        subscriptions = self._subscriptions = Subscriptions(connection, name, state, backend)
        client = name, self._connect.properties
        self._deliveries = Deliveries(
            context, connection, client, state, subscriptions, backend, self._ready, self.wake
        )
        subscriptions.is_for_bridge = self._connect.is_bridge
        subscriptions.on_removed = self._deliveries.forget
        subscriptions.group_window = min(subscriptions.group_window, self._deliveries.window)
        self._stage = _Stage.OPEN

    def _accept(self, is_present: bool, now: float) -> None:
        def on_refused(subscription: FilterRecord, text: str) -> None:
            self._deliveries.report_gap(subscription.pattern, "", f"subscription ended: {text}", None)

        if self.connection.is_closed:
            return
        connect, properties = self._connect, _OUR_LIMITS
        if not connect.client_id:
            properties += encode_property(Property.ASSIGNED_CLIENT_IDENTIFIER, self._session.name)
        if self._state.expiry != connect.properties.get(Property.SESSION_EXPIRY, 0):
            properties += encode_property(Property.SESSION_EXPIRY, self._state.expiry)
        self.connection.accept(is_present, properties, now)
        self._deliveries.resume(now)
        self._subscriptions.resume(on_refused, now)
        self.wake()

    def _on_old_record_removed(self, is_present: bool, answer: Answer, now: float) -> None:
        self._on_saved(answer, now)  # A refusal closes the connection, which is then not accepted.
        self._accept(is_present, now)

    def _on_saved(self, answer: Answer, now: float) -> None:
        if answer != DONE:
            text = f"its session cannot be kept: {answer[1]}"
            if self.connection.is_closed:
                self.connection.log("session lost", f"has left, and {text}")
            self.connection.close(reason_for(answer[0], Reason.UNSPECIFIED_ERROR), text, now)
            if not self._backend.has_failed:
                self._publications.drop_unacknowledged(now)
        self.wake()

    def _on_acknowledgement(self, kind: int, body: bytes, now: float) -> None:
        packet_id, rest = decode_packet_id(body)
        reason, properties = decode_reason(self.connection.version, rest) if rest else (0, b"")
        if properties:
            decode_properties(properties, OF_ACKNOWLEDGEMENT)
        if kind == PacketType.PUBREL:
            self._publications.on_release(packet_id, now)
        else:
            self._deliveries.on_acknowledgement(kind, packet_id, reason, now)

    def _on_disconnect(self, body: bytes, now: float) -> None:
        reason, block = decode_reason(self.connection.version, body)
        expiry = decode_properties(block, OF_DISCONNECT).get(Property.SESSION_EXPIRY, self._state.expiry)
        if expiry != self._state.expiry:
            if not self._state.expiry:
                raise protocol_error("a DISCONNECT cannot make a session persistent")
            self._state.expiry, self._has_record = self._granted(expiry), True
            self._subscriptions.renew(now)
        if not self.connection.is_closed:
            self.connection.end(Reason.UNSPECIFIED_ERROR if reason else Reason.SUCCESS, now)

    def _serve(self, now: float) -> None:
        context, deliveries = self._context, self._deliveries
        if context.output_bytes > context.settings.total_queue_bytes:
            context.scheduler.wake_at(self, now + RETRY_INTERVAL)
        elif self.connection.is_accepted:
            deliveries.send(now)
        retained_at = deliveries.settle_retained(now)
        if deliveries.commits.is_pending:
            deliveries.commits.flush(now)
        self._state.flush(now)
        if self.takes_packets:
            self.connection.resume()
        for time in (self._state.refresh_at, deliveries.give_up_at, retained_at):
            if time < NEVER:
                context.scheduler.wake_at(self, time if time > now else now + RETRY_INTERVAL)

    def _shut_down(self, now: float) -> None:
        """Publish the last messages, then save the record, and finish once the will is settled too."""
        state, backend, will = self._state, self._backend, self._will
        if self._stage == _Stage.OPEN:
            self._leave(now)
        # This drops the will of a client that is back at another member of a ring. It could arrive there
        # after the client's new messages, and would then say the opposite of the truth.
        if backend.has_failed:
            self._finish(now, state.expects_repeats)
            return
        state.flush(now)
        if self.successor:
            will.on_client_back(not self.successor._connect.clean_start, now)
        if now >= will.due_at:
            self._publish_will(now)
        is_idle = self._publications.is_handed_over and state.is_saved and backend.is_idle
        if self._stage == _Stage.LEAVING and (is_idle or now >= self._give_up_at):
            self._stage = _Stage.SAVED
            if state.expiry or self._has_record:
                state.save_final(now)
            is_idle = is_idle and state.is_saved and backend.is_idle
        if will.is_pending or not (self._stage == _Stage.SAVED and (is_idle or now >= self._give_up_at)):
            times = (will.due_at, self._give_up_at)
            self._context.scheduler.wake_at(self, min((each for each in times if each > now), default=NEVER))
            return
        if not is_idle:
            self.connection.log(
                "unconfirmed", "has left, and its last messages or its session were not kept in time"
            )
        may_repeat = state.expiry > 0 and (state.expects_repeats or not is_idle)
        if not may_repeat:  # Otherwise the broker has to remember how far each stream has come.
            self._publications.end_streams()
        self._finish(now, may_repeat)

    def _leave(self, now: float) -> None:
        state, self._stage, self._give_up_at = self._state, _Stage.LEAVING, now + LEAVE_TIME
        self._publications.flush(now)
        self._deliveries.commits.flush(now, is_last=True)
        if self._ending == Reason.SUCCESS:
            self._deliveries.settle_retained(now, is_leaving=True)
        lifetime = NEVER if state.expiry == NEVER_EXPIRES else state.expiry
        for subscription in state.record.filters.values() if not state.expiry else ():
            if subscription.durable:
                self._subscriptions.discard(subscription, False, now)
        self._backend.leave(_DEPARTURES.get(self._ending, "failed"), lifetime, now)
        if not self.connection.is_accepted or self._ending == Reason.SUCCESS:
            self._will.cancel()
        self._will.start_delay(lifetime, now)

    def _publish_will(self, now: float) -> None:
        if will := self._will.take():
            self._give_up_at = now + LEAVE_TIME
            self._publications.publish_will(will, now)

    def _finish(self, now: float, may_repeat: bool = False) -> None:
        self._stage = _Stage.FINISHED
        self._backend.close(may_repeat, now)
        self._context.scheduler.cancel_timer(self)
        self._on_finished(self)
        if successor := self.successor:
            successor.predecessor = None
            successor.wake()
