"""Sends a session's messages to its client, and takes the acknowledgements.

A message stays in the core's queue or log until the client has acknowledged it. So after a reconnection the
core offers it again. The session's record then says whether it was finished, or which packet identifier it
had. A QoS 2 message and its PUBREL each leave only once that record is saved, so not even a crash repeats
one.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item
from pubsub_udp.broker.frontends.mqtt.backend import Backend
from pubsub_udp.broker.frontends.mqtt.commits import Commits
from pubsub_udp.broker.frontends.mqtt.connection import OUTPUT_WINDOW, MqttConnection
from pubsub_udp.broker.frontends.mqtt.context import MqttContext
from pubsub_udp.broker.frontends.mqtt.messages import is_mqtt_topic
from pubsub_udp.broker.frontends.mqtt.outgoing import Outgoing, PublishEncoder
from pubsub_udp.broker.frontends.mqtt.ready_queues import ReadyQueues
from pubsub_udp.broker.frontends.mqtt.state import FilterRecord, InFlight, SessionState
from pubsub_udp.broker.frontends.mqtt.subscriptions import Subscriptions
from pubsub_udp.broker.holes import hole_before
from pubsub_udp.transport.cursors import Cursors, Position
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import GapReason
from pubsub_udp.wire.mqtt.packets import V5, PacketType, encode_acknowledgement
from pubsub_udp.wire.mqtt.properties import Properties, Property
from pubsub_udp.wire.mqtt.reasons import Reason, protocol_error
from pubsub_udp.wire.reasons import gap_reason_name

MAX_IN_FLIGHT: Final = 256
LAST_PACKET_ID: Final = 0xFFFF
STEPS_PER_TURN: Final = 2048  # A session opens and sends so many messages before the others have their turn.
# What the core has not offered again after so long has expired or been removed. The wait is short if many
# exchanges are open, so that a client that keeps reconnecting does not gather ever more of them.
RESEND_WAIT: Final = 3600.0
SHORT_RESEND_WAIT: Final = 5.0
MANY_IN_FLIGHT: Final = 4 * MAX_IN_FLIGHT
RETAINED_WAIT: Final = 1.0  # In a ring, retained messages may come a little after the subscription's answer.
_EXPIRED: Final = gap_reason_name(GapReason.EXPIRED)


class Deliveries:
    def __init__(
        self,
        context: MqttContext,
        connection: MqttConnection,
        client: tuple[str, Properties],
        state: SessionState,
        subscriptions: Subscriptions,
        backend: Backend,
        ready: ReadyQueues,
        wake: Callable[[], None],
    ) -> None:
        """`client` is its name, and the properties of its CONNECT."""
        self._name, properties = client
        self.window: int = min(properties.get(Property.RECEIVE_MAXIMUM, MAX_IN_FLIGHT), MAX_IN_FLIGHT)
        self.commits = Commits(state.record, subscriptions, backend)
        self.progress = 0  # It rises whenever the client takes or acknowledges something.
        self.give_up_at = NEVER
        self._context = context
        self._connection = connection
        self._state = state
        self._subscriptions = subscriptions
        self._ready = ready
        self._wake = wake
        self._encoder = PublishEncoder(connection, properties.get(Property.TOPIC_ALIAS_MAXIMUM, 0))
        self._in_flight, self._sent_to = state.record.in_flight, state.record.sent_to
        self._sent: dict[int, Outgoing | None] = {}  # These are in flight on this connection, by packet id.
        self._to_resend: dict[tuple[int, int, int], int] = {}  # packet ids, by subscription, stream and index
        self._inherited = dict(self._sent_to)
        self._current: Outgoing | None = None
        self._notices: list[Outgoing] = []
        self._cursors: dict[int, Cursors[Position]] = {}  # by subscription
        self._last_packet_id = 0
        self._retained_at = 0.0
        self._awaits_save = False

    def resume(self, now: float) -> None:
        """Take up the exchanges of earlier connections."""
        for packet_id, each in list(self._in_flight.items()):
            self._last_packet_id = packet_id
            if each.is_released:
                self._release(packet_id, now)
            elif each.stream:
                self._to_resend |= dict.fromkeys(_keys_of(each), packet_id)
            else:
                del self._in_flight[packet_id]
        if self._to_resend or self._inherited:
            self.give_up_at = now + (
                RESEND_WAIT if len(self._in_flight) < MANY_IN_FLIGHT else SHORT_RESEND_WAIT
            )

    def settle_retained(self, now: float, is_leaving: bool = False) -> float:
        """Note which subscriptions have delivered all their retained messages. Return when to look again."""
        given = self._subscriptions.given_retained
        if not given:
            return NEVER
        due = max(next(iter(given.values())) + RETAINED_WAIT, self._retained_at)
        if now < due and not is_leaving:
            return due
        self._retained_at = now + RETAINED_WAIT
        if not (self._ready or self.commits.has_retained):
            done = {number for number, time in given.items() if is_leaving or now >= time + RETAINED_WAIT}
            for number in done:
                del given[number]
                self._subscriptions.by_number[number].owes_retained = False
            self._subscriptions.forget_retained(done)
            self._state.save_soon(now)
        return self._retained_at if given else NEVER

    def withdraw(self, queue: DeliveryQueue) -> None:
        self.commits.withdraw(queue)
        current = self._current
        if current and current.item and not any(each.queue for each in (current, *current.followers)):
            self._current = None

    def forget(self, number: int) -> None:
        """Forget how far a subscription that has ended was sent."""
        self._cursors.pop(number, None)
        for key in [each for each in self._sent_to if each[0] == number]:
            del self._sent_to[key]

    def report_gap(self, topic: str, publisher: str, reason: str, count: int | None) -> None:
        notice = Outgoing(None, None)
        notice.topic = topic
        self._open_gap(notice, publisher, reason, count)
        self._notices.append(notice)
        self._wake()

    def on_acknowledgement(self, kind: int, packet_id: int, reason: int, now: float) -> None:
        """Take a PUBACK, a PUBREC or a PUBCOMP."""
        if (message := self._in_flight.get(packet_id)) is None:
            if kind == PacketType.PUBREC:
                unknown = Reason.PACKET_IDENTIFIER_NOT_FOUND if self._connection.version == V5 else 0
                self._connection.send(encode_acknowledgement(PacketType.PUBREL, packet_id, unknown), now)
            return
        if (message.qos == 1) != (kind == PacketType.PUBACK):
            raise protocol_error(f"a {PacketType(kind).name} answers a message of QoS {message.qos}")
        if kind == PacketType.PUBCOMP and not message.is_released:
            raise protocol_error("a PUBCOMP answers no PUBREL")
        self.progress += 1
        if self._to_resend:
            self._stop_awaiting(message)
        if kind == PacketType.PUBREC and reason < Reason.UNSPECIFIED_ERROR:
            self._release(packet_id, now)
            return
        del self._in_flight[packet_id]
        if outgoing := self._sent.pop(packet_id, None):
            self._on_received(outgoing, message.index, now)

    def send(self, now: float) -> None:
        """Send as much as the client's window and the connection's output allow."""
        packets: list[bytes] = []
        room, steps, needs_save = OUTPUT_WINDOW, STEPS_PER_TURN, False
        while not self._awaits_save and self._connection.has_room:
            if (outgoing := self._current or self._next(now)) is None:
                self._give_up_if_due(now)
                break
            self._current, count = outgoing, len(outgoing.contents.payloads)
            while outgoing.position < count and room > 0 and self._fits_window(outgoing):
                if packet := self._packet_for(outgoing, now):
                    packets.append(packet)
                    room, needs_save = room - len(packet), needs_save or outgoing.qos == 2
                outgoing.position += 1
            if outgoing.position == count:
                self._on_sent(outgoing, now)
            steps -= count + 1
            if room <= 0 or steps <= 0:
                self._wake()
            if room <= 0 or steps <= 0 or outgoing.position < count:
                break
        if packets and needs_save:
            self._awaits_save = True
            self._state.when_saved(partial(self._write, packets), now)
        elif packets:
            self._write(packets, now)

    def _write(self, packets: list[bytes], now: float) -> None:
        self._awaits_save = False
        self.progress += 1
        self._context.sent += len(packets)
        self._connection.send(b"".join(packets), now)

    def _fits_window(self, outgoing: Outgoing) -> bool:
        return len(self._sent) < self.window or not (outgoing.qos or self._to_resend)

    def _next(self, now: float) -> Outgoing | None:
        if self._notices:
            return self._notices.pop(0)
        if (taken := self._ready.take(now)) is None:
            return None
        queue, item = taken
        outgoing = Outgoing(queue, item)
        self.commits.add(queue, outgoing)
        if subscription := self._subscriptions.by_number.get(queue.subscription):
            outgoing.is_shared = bool(subscription.group)
            if not outgoing.is_shared:  # A group finds the holes in its streams itself.
                self._report_hole(queue, item, now)
            self._open(outgoing, item, subscription, now)
        return outgoing

    def _report_hole(self, queue: DeliveryQueue, item: Item, now: float) -> None:
        if isinstance(item, Batch) and item.head.handling.is_retained_copy:
            return
        if (cursors := self._cursors.get(queue.subscription)) is None:
            cursors = self._cursors[queue.subscription] = Cursors(
                Position, self._context.settings.max_streams
            )
        if hole := hole_before(item, cursors, now):
            self.report_gap(queue.topic, hole.publisher, "lost upstream", hole.missed)

    def _open(self, outgoing: Outgoing, item: Item, subscription: FilterRecord, now: float) -> None:
        if not isinstance(item, Batch):
            self._open_gap(outgoing, item.publisher, gap_reason_name(item.reason), item.missed or None)
            return
        head, subscriptions = item.head, [subscription]
        if head.publisher == self._name and subscription.options.no_local:
            return
        if head.handling.dropped and not outgoing.is_shared:
            reason = gap_reason_name(GapReason.SPOOL)
            self.report_gap(outgoing.topic, head.publisher, reason, head.handling.dropped_count or None)
        if self._ready and not (outgoing.is_shared or head.handling.is_retained_copy):
            subscriptions += self._merge_overlapping(outgoing, item, now)
        outgoing.open_batch(item, subscriptions)
        if not is_mqtt_topic(outgoing.topic):
            outgoing.position = head.messages
            self.report_gap(outgoing.topic, head.publisher, "not an MQTT topic", head.messages)
            if outgoing.is_shared:
                self.commits.note_settled(outgoing, head.first, head.messages)

    def _merge_overlapping(self, leader: Outgoing, batch: Batch, now: float) -> list[FilterRecord]:
        """Let the subscriptions that have the same batch next share its copy, and return them.

        One that is ahead or behind sends a copy of its own, as MQTT allows. So none can lose or overtake.
        """
        by_number, head = self._subscriptions.by_number, batch.head
        sent_to = self._sent_to.get((leader.subscription, head.stream))

        def may_merge(queue: DeliveryQueue) -> bool:
            other = by_number.get(queue.subscription)
            if other is None or other.group or (other.options.no_local and head.publisher == self._name):
                return False
            return queue is not leader.queue and self._sent_to.get((other.number, head.stream)) == sent_to

        for queue, same in self._ready.take_same(leader.topic, batch, may_merge):
            follower = Outgoing(queue, same)
            follower.leader, follower.stream = leader, head.stream
            leader.followers = [*leader.followers, follower]
            self.commits.add(queue, follower)
            self._report_hole(queue, same, now)
        return [by_number[each.subscription] for each in leader.followers]

    def _open_gap(self, outgoing: Outgoing, publisher: str, reason: str, count: int | None) -> None:
        self._context.gaps += 1
        if reason != _EXPIRED:
            amount = "may have missed messages" if count is None else f"missed {count:,} message(s)"
            self._connection.log("gap", f"{amount} on {outgoing.topic!r}: {reason}")
        if subscription := self._subscriptions.to_gaps:
            outgoing.open_gap(subscription, publisher, reason, count)

    def _packet_for(self, outgoing: Outgoing, now: float) -> bytes | None:
        """Return the packet for the next message, and note that it is in flight. Return None to skip it."""
        number, stream, index = outgoing.subscription, outgoing.stream, outgoing.first + outgoing.position
        others = tuple(each.subscription for each in outgoing.followers) if outgoing.followers else ()
        earlier_id = self._take_earlier_id((number, *others), stream, index) if self._to_resend else None
        if stream and not earlier_id and self._sent_to and index <= self._sent_to.get((number, stream), 0):
            return None
        if stream and self._state.expiry and not earlier_id:
            for each in (number, *others):
                self._sent_to[each, stream] = index
        qos = self._in_flight[earlier_id].qos if earlier_id else outgoing.qos
        packet_id = earlier_id or (self._free_packet_id() if qos else None)
        is_expired = outgoing.expires_at < NEVER and not earlier_id and outgoing.time_left(now) <= 0
        packet = None if is_expired else self._encoder.encode(outgoing, qos, packet_id, bool(earlier_id), now)
        if packet is None:
            outgoing.skip(_EXPIRED if is_expired else "too large for the client")
            self._in_flight.pop(earlier_id or 0, None)
        if packet and packet_id:
            self._in_flight[packet_id] = InFlight(number, stream, index, qos, others)
            self._sent[packet_id] = outgoing
            outgoing.unacknowledged += 1
        elif outgoing.is_shared:
            self.commits.note_settled(outgoing, index, 1)
        return packet

    def _take_earlier_id(self, numbers: tuple[int, ...], stream: int, index: int) -> int | None:
        """Return the packet identifier under which an earlier connection has sent the message."""
        packet_id = next(filter(None, (self._to_resend.get((each, stream, index)) for each in numbers)), None)
        if packet_id:
            self._stop_awaiting(self._in_flight[packet_id])
        return packet_id

    def _stop_awaiting(self, message: InFlight) -> None:
        for key in _keys_of(message):
            self._to_resend.pop(key, None)

    def _free_packet_id(self) -> int:
        packet_id = self._last_packet_id % LAST_PACKET_ID + 1
        while packet_id in self._in_flight:
            packet_id = packet_id % LAST_PACKET_ID + 1
        self._last_packet_id = packet_id
        return packet_id

    def _on_sent(self, outgoing: Outgoing, now: float) -> None:
        self._current = None
        if outgoing.skipped and isinstance(outgoing.item, Batch):
            for reason, count in outgoing.skipped.items():
                self.report_gap(outgoing.topic, outgoing.item.head.publisher, reason, count)
        self._acknowledge_if_done(outgoing, now)

    def _on_received(self, outgoing: Outgoing, index: int, now: float) -> None:
        outgoing.unacknowledged -= 1
        if outgoing.is_shared:
            self.commits.note_settled(outgoing, index, 1)
        self._acknowledge_if_done(outgoing, now)

    def _acknowledge_if_done(self, outgoing: Outgoing, now: float) -> None:
        if outgoing.is_done:
            followers, outgoing.followers = outgoing.followers, ()  # This breaks a reference cycle.
            for each in (outgoing, *followers):
                if each.queue:
                    self.commits.advance(each.queue, now)

    def _release(self, packet_id: int, now: float) -> None:
        def on_saved(now: float) -> None:
            self._connection.send(encode_acknowledgement(PacketType.PUBREL, packet_id), now)
            if outgoing:
                self._on_received(outgoing, message.index, now)

        message, outgoing = self._in_flight[packet_id], self._sent.get(packet_id)
        message.is_released, self._sent[packet_id] = True, None
        self._state.when_saved(on_saved, now)

    def _give_up_if_due(self, now: float) -> None:
        """End the exchanges whose messages are gone.

        The client may hold a QoS 2 identifier until its PUBREL.
        """
        if now < self.give_up_at:
            return
        for packet_id in dict.fromkeys(self._to_resend.values()):
            if self._in_flight[packet_id].qos == 2:
                self._release(packet_id, now)
            else:
                del self._in_flight[packet_id]
        for key, index in self._inherited.items():
            if self._sent_to.get(key) == index:
                del self._sent_to[key]
        self._to_resend, self._inherited, self.give_up_at = {}, {}, NEVER


def _keys_of(message: InFlight) -> list[tuple[int, int, int]]:
    return [(each, message.stream, message.index) for each in (message.subscription, *message.also_for)]
