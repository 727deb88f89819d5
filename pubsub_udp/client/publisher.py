"""The publisher keeps each message until the broker confirms it, or until it has failed.

Each topic has a `Stream`, which uses a channel of the connection to the topic's owner. When that connection
is lost or the owner changes, the stream is rewound and resends all that is unconfirmed. The broker drops the
repeats by their indices.

The weight of the unconfirmed messages is bounded for each topic and in total. `publish` accepts nothing while
either window is full.
"""

from random import Random
from typing import Final

from mypy_extensions import mypyc_attr

from pubsub_udp.arguments import Unchecked
from pubsub_udp.client.base_publisher import BasePublisher
from pubsub_udp.client.checks import as_bytes, check_advertised, handling_of, too_large
from pubsub_udp.client.failures import FlushMark, unconfirmed
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.stream import MESSAGE_OVERHEAD, Stream
from pubsub_udp.errors import Unconfirmed, UnconfirmedMessage
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.cursors import RESEND_HORIZON
from pubsub_udp.wire.attributes import encode_attributes
from pubsub_udp.wire.batch import PLAIN, DeliveryOptions
from pubsub_udp.wire.control import Code, Outcome
from pubsub_udp.wire.header import MAX_MESSAGE

# This bounds one topic's unconfirmed bytes, so that a topic that is held back blocks no other.
TOPIC_WINDOW: Final = 8 << 20
TOTAL_WINDOW: Final = 128 << 20
MAX_STREAMS: Final = 65_536


@mypyc_attr(allow_interpreted_subclasses=True)
class Publisher(BasePublisher[Stream]):
    def __init__(self, name: str, random: Random, changed: set[object]) -> None:
        super().__init__(random, changed)
        self._name = name.encode()
        self._weight = 0
        self._expired: set[Stream] = set()  # those whose expired batches `publish` has yet to report
        self._backlog = FlushMark((), {})  # what was waiting when batches last expired

    def publish(
        self,
        topic: Unchecked,
        payload: Unchecked,
        attributes: Unchecked,
        now: float,
        ttl: Unchecked = None,
        to: Unchecked = None,
        retain: Unchecked = False,
    ) -> bool:
        try:
            stream: Stream | None = self._streams[topic]
        except (KeyError, TypeError):
            stream = None
        if stream is None:  # Open it outside `except`, so that its errors do not chain to the KeyError.
            stream = self._open(topic, now)
        body: bytes = payload if type(payload) is bytes else as_bytes(payload)
        weight = len(body)
        if weight > MAX_MESSAGE:
            raise too_large("message", weight)
        if stream is None or stream.weight >= TOPIC_WINDOW or self._weight >= TOTAL_WINDOW:
            return False
        if attributes or stream.has_rules or ttl is not None or to is not None or retain:
            weight += self._note_extras(stream, attributes, ttl, to, retain)
        self._append(stream, body, weight, now)
        return True

    def would_accept(self, topic: Unchecked) -> bool:
        """Return whether the topic has room, and nothing to refuse a message for. Any thread may ask."""
        stream = self._streams.get(topic) if isinstance(topic, str) else None
        if stream is None or stream.weight >= TOPIC_WINDOW or self._weight >= TOTAL_WINDOW:
            return False
        return not (stream.has_rules and (stream.filters or stream in self._expired))

    def publish_accepted(
        self, topic: str, payload: bytes, attributes: bytes, handling: DeliveryOptions, now: float
    ) -> bool:
        """Take a checked message that `would_accept` has let in.

        Return False if its topic has failed since.
        """
        if topic not in self._streams and (topic, None) in self._failures:
            return False
        stream = self._streams.get(topic) or self._add_stream(topic)
        if stream.has_rules or handling is not PLAIN:
            stream.handle_next(handling)
            stream.has_rules |= stream in self._expired
        if attributes:
            stream.add_attributes(attributes)
        if stream.times:  # Another thread may have read the clock later, and queued its message sooner.
            now = max(now, stream.times[-1])
        self._append(stream, payload, len(payload) + len(attributes), now)
        return True

    def fail_accepted(self, topic: str, messages: list[UnconfirmedMessage]) -> None:
        """Add the messages that `publish_accepted` has turned down to their topic's failure."""
        self._failures.add_unsent(topic, unconfirmed(messages, "earlier ones on the topic had failed"))

    def _append(self, stream: Stream, body: bytes, weight: int, now: float) -> None:
        if not stream.payloads:
            self.busy[stream] = None
            stream.used_at = now
            self._wake(stream)
        stream.payloads.append(body)
        stream.times.append(now)
        weight += MESSAGE_OVERHEAD
        stream.weight += weight
        self._weight += weight

    def _note_extras(
        self, stream: Stream, attributes: Unchecked, ttl: Unchecked, to: Unchecked, retain: Unchecked
    ) -> int:
        """Check and record the next message's attributes and handling. Return the size of its attributes."""
        encoded = encode_attributes(attributes) if attributes else b""
        if stream.has_rules or ttl is not None or to is not None or retain:
            check_advertised(stream.topic, stream.filters, encoded)
            handling = handling_of(ttl, to, retain)
            if retain and (refusal := self._retain_refusal(stream.topic)):
                raise explain(refusal, stream.topic)
            if stream in self._expired and self._backlog.is_passed(self.busy):
                # The error may end the application, so it waits until the outage's backlog is safe.
                self._expired.remove(stream)
                self._failures.check((stream.topic, None))
            if to is not None:
                self._failures.check((stream.topic, to))
            stream.handle_next(handling)
            if retain:
                stream.last_to_retain = stream.published + 1
            stream.has_rules |= stream in self._expired
        if encoded:
            stream.add_attributes(encoded)
        return len(encoded)

    def give_up(self, mark: FlushMark, cause: str) -> Unconfirmed:
        rest = [message for stream in self.busy for message in stream.unconfirmed()]
        return self._failures.report(mark, unconfirmed(rest, cause))

    def reroute(self, now: float) -> None:
        self._leave_old_connections(now)
        waiting = [each for each in self.busy if each.channel is None]
        if sum(self._expire_batches(stream, now) for stream in waiting):
            self._backlog = FlushMark(self.busy, {})
        for stream in waiting:
            if stream.last_to_retain > stream.confirmed and (refusal := self._retain_refusal(stream.topic)):
                self.fail(stream, str(explain(refusal, stream.topic)), now)
            elif stream in self.busy:
                self._wake(stream)

    def on_outcome(self, connection: Connection, channel: int, outcome: Outcome, now: float) -> None:
        if stream := self._by_channel.get((connection, channel)):
            self.confirm(stream, outcome.request)
            if outcome.code == Code.UNAVAILABLE:
                self._end_channel(stream, now)
                stream.rewind()
                stream.is_refused, self._refused[stream] = True, None
            elif outcome.code == Code.NO_SUCH_CLIENT and stream.has_sent_batches:
                self._skip_batch(stream, str(explain(outcome, stream.topic)), now)
            elif outcome.code != Code.OK:
                self.fail(stream, str(explain(outcome, stream.topic)), now)

    def confirm(self, stream: Stream, index: int) -> None:
        if freed := stream.confirm(index):
            self._weight -= freed
            self.confirmations += 1
            stream.is_refused = False
            self._changed.add(self)
            assert 0 <= stream.weight <= self._weight, "a send window is miscounted"
            if not stream.weight:
                del self.busy[stream]
                assert self.busy or not self._weight, "an idle publisher counts unconfirmed bytes"

    def fail(self, stream: Stream, cause: str, now: float) -> None:
        if messages := stream.unconfirmed():
            self._failures.add(stream, None, unconfirmed(messages, cause))
        self._weight -= stream.weight
        self._changed.add(self)
        self._retire(stream, now)

    def _expire_batches(self, stream: Stream, now: float) -> int:
        """Fail the batches that were first sent before the horizon, and return the number of messages.

        The broker may have taken them and forgotten that since, so resending could deliver them twice.
        The stream goes on with its id and indices, which keeps its later messages in order and unique.
        """
        last, messages = stream.sent_before(now - RESEND_HORIZON)
        if messages:
            cause = "the broker was away for over an hour, so resending could deliver twice"
            self._failures.add(stream, None, unconfirmed(messages, cause))
            self.confirm(stream, last)
            self._expired.add(stream)
            stream.has_rules = True
        return len(messages)

    def _skip_batch(self, stream: Stream, cause: str, now: float) -> None:
        """Fail the oldest batch, which alone was refused, and go on with the stream on a new channel."""
        head, messages = stream.oldest_batch()
        self._failures.add(stream, head.handling.recipient, unconfirmed(messages, cause))
        self.confirm(stream, head.last)
        self._end_channel(stream, now)
        stream.rewind()
        if stream in self.busy:
            self._wake(stream)

    def _open(self, topic: Unchecked, now: float) -> Stream | None:
        self.check_topic(topic)
        self._failures.check((topic, None))
        if len(self._streams) >= MAX_STREAMS:
            idle = sorted(
                (each for each in self._streams.values() if not each.weight), key=lambda each: each.used_at
            )
            if not idle:
                return None
            for stream in idle[: MAX_STREAMS // 4]:
                self._retire(stream, now)
        return self._add_stream(topic)

    def _add_stream(self, topic: str) -> Stream:
        stream = self._streams[topic] = Stream(topic, self._random.getrandbits(64), self._name)
        self._apply_advertisement(stream)
        return stream

    def _retire(self, stream: Stream, now: float) -> None:
        super()._retire(stream, now)
        self._expired.discard(stream)
