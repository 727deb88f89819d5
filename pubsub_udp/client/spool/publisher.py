"""The spooled publisher writes each message to storage, and sends from there until the broker confirms it.

No message fails for its age, since a broker with a store keeps the cursors of spooled streams.

A topic that the broker refuses is *parked*: its messages stay, the other topics go on, and it asks again from
time to time. That is logged, and makes `flush` fail.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import inf
from random import Random
from typing import Final, NamedTuple

from pubsub_udp.client.base_publisher import BasePublisher
from pubsub_udp.client.checks import Payload, as_body, check_advertised, handling_of
from pubsub_udp.client.failures import FlushMark
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.publisher import MAX_STREAMS
from pubsub_udp.client.requests import Requests
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.spool.boots import Shift
from pubsub_udp.client.spool.clock import SpoolClock
from pubsub_udp.client.spool.inventory import Inventory
from pubsub_udp.client.spool.options import SpoolOptions
from pubsub_udp.client.spool.set_aside import SetAside
from pubsub_udp.client.spool.size_limit import SizeLimit
from pubsub_udp.client.spool.storage import LAST_INDEX, Row, SpoolStorage, StoredStream, weight_of
from pubsub_udp.client.spool.topic import SpooledTopic
from pubsub_udp.errors import SpoolError, SpoolFull, Unconfirmed
from pubsub_udp.text import counted
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.node import NEVER, Logger
from pubsub_udp.wire.attributes import Value, encode_attributes
from pubsub_udp.wire.control import Code, Outcome
from pubsub_udp.wire.header import MAX_DATAGRAM, MAX_MESSAGE, MAX_NICE

RETRY_INTERVAL: Final = 60.0
SENT_SHARE: Final = 1 / 4  # What is sent cannot be dropped, so it may take only this share of the spool.
LASTING_REFUSALS: Final = (Code.DENIED, Code.NO_SUCH_TOPIC, Code.INVALID)


class Spool(NamedTuple):
    """This is an open spool, and what it needs to know of its machine."""

    storage: SpoolStorage
    options: SpoolOptions
    boot_id: str
    wall_clock: Callable[[], float]
    opened_at: float


class SpooledPublisher(BasePublisher[SpooledTopic]):
    def __init__(
        self,
        settings: ClientSettings,
        spool: Spool,
        requests: Requests,
        random: Random,
        changed: set[object],
        log: Logger,
    ) -> None:
        super().__init__(random, changed)
        self.failure: SpoolError | None = None  # This is set when the spool cannot be used any more.
        self.deadline = NEVER
        self.opened_at = spool.opened_at
        self.title = spool.storage.title
        self._settings = settings
        self._storage = storage = spool.storage
        self._options = spool.options
        self._requests = requests
        self._log = log
        self._parked: dict[SpooledTopic, None] = {}
        self._damaged: dict[SpooledTopic, None] = {}
        self._retry_at = NEVER
        contents = storage.load()
        self._clock = SpoolClock(storage, contents, spool.boot_id, spool.wall_clock, spool.opened_at)
        self._clock.on_dated = self._wake_all
        self._inventory = Inventory(storage, contents, self._streams, random)
        self._limit = SizeLimit(self._inventory, spool.options, self._tidy, log)
        self._set_aside = SetAside(self._inventory, self._failures, log)
        storage.save_name(settings.name)
        for stream in contents.streams:
            if stream.count:
                topic = self._streams.get(stream.topic) or self._add_topic(stream.topic)
                self._inventory.add_stream(topic, stream)
                self._limit.watch(topic)
                self.busy[topic] = None
            else:
                storage.remove_stream(stream)

    @property
    def spooled(self) -> int:
        return self._inventory.count

    def publish(
        self,
        topic: str,
        payload: Payload,
        attributes: Mapping[str, Value] | None,
        now: float,
        ttl: float | None = None,
        to: str | None = None,
        retain: bool = False,
    ) -> bool:
        spooled = self._streams.get(topic) if isinstance(topic, str) else None
        spooled = spooled or self._open(topic, now)
        body = (
            payload if type(payload) is bytes and len(payload) <= MAX_MESSAGE else as_body(payload, "message")
        )
        encoded = encode_attributes(attributes) if attributes else b""
        if spooled.filters:
            check_advertised(topic, spooled.filters, encoded)
        ttl_us = None
        if ttl is not None or to is not None or retain:
            ttl_us = handling_of(ttl, to, retain).ttl_us
            if retain and (refusal := self._retain_refusal(topic)):
                raise explain(refusal, topic)
        recipient = to.encode() if to else b""
        inventory, stream = self._inventory, spooled.current
        if stream is None or stream.last == LAST_INDEX:
            stream = inventory.begin_stream(spooled, self._settings.name, self._clock.boot.number)
            self._tidy(spooled, now)
        weight = weight_of(recipient, encoded, body)
        if inventory.weight + weight > self._options.size:
            self._close_topics([each for each in self._idle_topics() if each is not spooled], now)
            if not self._limit.make_room(spooled, weight, now):
                return False
        row = Row(
            stream.key(stream.last + 1), now, ttl_us, 1 if retain else 0, recipient, encoded, body, 0, weight
        )
        inventory.append(spooled, stream, row)
        self._limit.watch(spooled)
        if spooled not in self._parked:
            self.busy[spooled] = None
            self._wake(spooled)
        return True

    def _open(self, name: str, now: float) -> SpooledTopic:
        self.check_topic(name)
        if len(self._streams) >= MAX_STREAMS:
            if not (idle := self._idle_topics()):
                raise SpoolFull(f"{self.title} holds {MAX_STREAMS:,} topics, its limit; use fewer topics")
            self._close_topics(sorted(idle, key=lambda each: each.used_at)[: MAX_STREAMS // 4], now)
        return self._add_topic(name)

    def _add_topic(self, name: str) -> SpooledTopic:
        topic = self._streams[name] = SpooledTopic(name, self._storage, self)
        self._apply_advertisement(topic)
        return topic

    def _idle_topics(self) -> list[SpooledTopic]:
        return [each for each in self._streams.values() if not each.count]

    def _close_topics(self, idle: Sequence[SpooledTopic], now: float) -> None:
        for topic in idle:
            topic.current = None
            self._tidy(topic, now)
            self._retire(topic, now)
        self._limit.forget_closed_topics()

    # Sending

    def window(self) -> float:
        return self._options.size * SENT_SHARE / max(1, len(self.busy))

    def batch_size(self, connection: Connection) -> float:
        """Share the connection's batch size among the topics, since their batches are sent interleaved.

        Otherwise, on a slow link, hundreds of large batches would be under way and none would be complete.
        """
        whole = connection.batch_size
        return max(min(whole, connection.path_size.size), whole / max(1, len(self.busy)))

    def shift_of(self, stream: StoredStream) -> Shift:
        return self._clock.shifts[stream.boot]

    def on_damaged(self, topic: SpooledTopic) -> None:
        self._damaged[topic], self.deadline = None, -inf

    def on_error(self, error: SpoolError) -> None:
        self.failure, self.deadline = self.failure or error, -inf

    def on_sending_retained(self, topic: SpooledTopic) -> None:
        """Warn if the broker will not retain it. Holding it back would stop the topic's later messages."""
        if not topic.has_warned_of_retaining and (refusal := self._retain_refusal(topic.topic)):
            topic.has_warned_of_retaining = True
            text = "the spool's messages on %r are delivered but not retained by the broker: %s"
            self._log.warning(text, topic.topic, refusal.text)

    def poll(self, now: float) -> None:
        try:
            self._clock.poll(self._requests, now)
            while self._damaged:
                self._set_aside.damaged(topic := self._damaged.popitem()[0])
                self._changed.add(self)
                self._tidy(topic, now)
        except SpoolError as error:
            self.on_error(error)
        if now >= self._retry_at:
            self._retry_at = NEVER
            if not all(each.is_forbidden for each in self._parked):
                for topic in self._idle_topics():  # Their channels count against the broker's limits.
                    self._end_channel(topic, now)
            self._unpark(None)
        self.deadline = self._retry_at

    def on_outcome(self, connection: Connection, channel: int, outcome: Outcome, now: float) -> None:
        if topic := self._by_channel.get((connection, channel)):
            try:
                if freed := topic.confirm(outcome.request):
                    self._inventory.weight -= freed
                    self.confirmations += 1
                    self._changed.add(self)
                if outcome.code != Code.OK:
                    self._on_refusal(topic, outcome, now)
                self._tidy(topic, now)
            except SpoolError as error:
                self.on_error(error)

    def _on_refusal(self, topic: SpooledTopic, outcome: Outcome, now: float) -> None:
        has_sent, sent_earlier = bool(topic.in_flight), topic.sent_earlier
        self._end_channel(topic, now)
        topic.rewind()
        cause = str(explain(outcome, topic.topic))
        if outcome.code == Code.UNAVAILABLE:
            topic.is_refused, self._refused[topic] = True, None
            return
        self._changed.add(self)
        if outcome.code == Code.NO_SUCH_CLIENT and has_sent:
            topic.is_probing = True
            self._set_aside.for_absent_recipient(topic, cause)
        elif outcome.code == Code.INVALID and topic.name != self._settings.name:
            # The broker is of an earlier release, or the key may not go by the name of that opening.
            self._send_under_own_name(topic, sent_earlier)
        elif topic.count:
            topic.is_probing, topic.is_forbidden = True, outcome.code in LASTING_REFUSALS
            self._park(topic, cause, now)
        self._limit.watch(topic)

    def _send_under_own_name(self, topic: SpooledTopic, sent_earlier: int) -> None:
        """Without keys the stream keeps its id. With keys, a broker requires the id of the new name."""
        if self._settings.secret is None:
            topic.name = self._settings.name
        else:
            self._set_aside.sent_under_old_name(topic, sent_earlier)
            topic.rename_oldest(self._settings.name)

    def _tidy(self, topic: SpooledTopic, now: float) -> None:
        """Go on with the next stream if the oldest is finished, and wake the channel or let it rest."""
        while topic.streams and self._inventory.remove_if_finished(topic, topic.oldest):
            self._end_channel(topic, now)
            if topic.streams:
                topic.prepare_oldest()
        if not topic.count:
            self.busy.pop(topic, None)
            self._parked.pop(topic, None)
            if topic.nice:  # The topic's next message is fresh, and gets a channel of the usual priority.
                self._end_channel(topic, now)
        elif topic in self.busy:
            self._wake(topic)

    def _wake(self, stream: SpooledTopic) -> None:
        if stream.channel is None:
            if stream.oldest.boot not in self._clock.shifts:
                return
            # A long backlog gives way, so that a fresh message does not wait even for many of them.
            stream.nice = MAX_NICE if stream.count > 1 and stream.weight > MAX_DATAGRAM else 0
            # If the broker refuses the old name and that answer is lost, only one message is in doubt.
            stream.is_probing |= stream.name != self._settings.name and self._settings.secret is not None
        super()._wake(stream)

    def _wake_all(self) -> None:
        for topic in self.busy:
            self._wake(topic)

    def reroute(self, now: float) -> None:
        self._leave_old_connections(now)
        self._unpark(None)
        self._wake_all()

    def check_kept(self) -> None:
        """Raise `SpoolError` if messages wait that the next opening would not find."""
        if self.spooled:
            self._storage.check_present()

    def close(self, now: float) -> None:
        """Record how the clocks stand. Nothing is lost without this."""
        with suppress(SpoolError):
            self._clock.note_wall_clock(now)
            self._clock.save(now)

    # Refused topics

    def mark(self, topic: str | None = None) -> FlushMark:
        self._unpark(topic)  # Only the broker can say whether it still refuses them.
        return super().mark(topic)

    def give_up(self, mark: FlushMark, cause: str) -> Unconfirmed:
        return self._failures.report(mark, self._still_spooled(self.spooled, cause))

    def _still_spooled(self, count: int, cause: str) -> Unconfirmed:
        """Return an error that lists no messages, since publishing them again would deliver them twice."""
        return Unconfirmed(f"{self.title} keeps {counted(count, 'unconfirmed message')}: {cause}")

    def _park(self, topic: SpooledTopic, cause: str, now: float) -> None:
        error = self._still_spooled(topic.count, cause)
        if cause != topic.refusal:
            self._log.warning("%s", error)
        self._failures.tell_flushes(topic, None, error)
        topic.refusal, self._parked[topic] = cause, None
        self.busy.pop(topic, None)
        self._retry_at = min(self._retry_at, now + RETRY_INTERVAL)
        self.deadline = min(self.deadline, self._retry_at)

    def _unpark(self, name: str | None) -> None:
        for topic in [each for each in self._parked if name in (None, each.topic)]:
            del self._parked[topic]
            self.busy[topic] = None
            self._wake(topic)
