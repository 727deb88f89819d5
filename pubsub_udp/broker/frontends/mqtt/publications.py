"""Takes the messages that an MQTT client publishes, and acknowledges them in the order in which they came.

Consecutive messages on one topic become one batch. Each topic has a stream, as a native publisher's has.
A persistent session saves a QoS 2 message's stream and index before it publishes it. If the client sends the
message again after a crash, it gets the same index, and the broker drops it as it drops any repeat.
"""

from collections import deque
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.frontends.mqtt.admission import topic_refusal
from pubsub_udp.broker.frontends.mqtt.backend import Backend
from pubsub_udp.broker.frontends.mqtt.codes import ending_for, reason_for
from pubsub_udp.broker.frontends.mqtt.connection import MqttConnection
from pubsub_udp.broker.frontends.mqtt.context import MqttContext
from pubsub_udp.broker.frontends.mqtt.messages import (
    NO_PROPERTIES,
    attributes_of,
    read_publish_properties,
)
from pubsub_udp.broker.frontends.mqtt.state import SessionState
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.matching.names import has_wildcard
from pubsub_udp.wire.batch import Contents, DeliveryOptions, decode_batch_head, encode_batch, stream_id
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.header import MAX_MESSAGE
from pubsub_udp.wire.mqtt.connect import Will
from pubsub_udp.wire.mqtt.packets import (
    DUP,
    PUBLISH,
    QOS_SHIFT,
    RETAIN,
    V5,
    PacketType,
    encode_acknowledgement,
)
from pubsub_udp.wire.mqtt.properties import check_text
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason, malformed, protocol_error
from pubsub_udp.wire.reasons import code_name

RECEIVE_MAXIMUM: Final = 1024
TOPIC_ALIAS_MAXIMUM: Final = 1024
LONGEST_ALIASED: Final = 256  # A topic is refused at this length, so more of it need not be kept.
BATCH_BYTES: Final = 32 << 10
BATCH_WEIGHT: Final = 1024  # Python needs about so many bytes for a batch that waits for its answer.
WINDOW: Final = 4 << 20  # The client is not read while so many bytes wait for their answers.


class _Stream:
    __slots__ = ("id", "last", "salt")

    def __init__(self, salt: int, publisher: bytes, topic: str, last: int = 0) -> None:
        self.salt = salt
        self.id = stream_id(salt, publisher, topic)
        self.last = last


class _Publication:
    """These messages are published and answered together."""

    def __init__(self, topic: str, flags: int, ttl_us: int | None, stream: _Stream | Answer) -> None:
        self.topic = topic
        self.flags = flags
        self.qos = flags >> QOS_SHIFT
        self.ttl_us = ttl_us
        self.stream = stream if isinstance(stream, _Stream) else None
        self.answer = None if isinstance(stream, _Stream) else stream
        self.packet_ids: list[int] = []
        self.payloads: list[bytes] = []
        self.attributes: list[bytes] = []
        self.weight = BATCH_WEIGHT
        self.awaits_save = False


class Publications:
    def __init__(
        self,
        context: MqttContext,
        connection: MqttConnection,
        session: Session,
        state: SessionState,
        backend: Backend,
    ) -> None:
        self._weight = 0  # of all that is unanswered
        self._context = context
        self._connection = connection
        self._session = session
        self._name = session.name.encode()
        self._state = state
        self._received = state.record.received
        self._inherited = {packet_id for packet_id, position in self._received.items() if position}
        self._backend = backend
        self._codecs = PUBLISH[connection.version]
        self._aliases: dict[int, str] = {}
        self._streams: dict[str, _Stream] = {}
        self._current: _Publication | None = None  # It still takes messages.
        self._unpublished: deque[tuple[_Publication, int, Batch]] = deque()  # until a save, with their salts
        self._unanswered: deque[_Publication] = deque()

    @property
    def is_handed_over(self) -> bool:
        return not self._unpublished

    @property
    def is_busy(self) -> bool:
        return self._weight > WINDOW

    def on_publish(self, first_byte: int, body: bytes, now: float) -> None:
        flags, qos = first_byte & 0x07, first_byte >> QOS_SHIFT & 0x03
        if qos == 3 or (first_byte & DUP and not qos):
            raise malformed("a PUBLISH has QoS 3, or has QoS 0 and is marked as a duplicate")
        topic, packet_id, block, payload = self._codecs[qos].decode(body)
        attributes, ttl_us, alias = read_publish_properties(block) if block else NO_PROPERTIES
        if alias is not None:
            topic = self._resolve(topic, alias)
        if packet_id == 0:
            raise malformed("a packet identifier is 0")
        if len(payload) > MAX_MESSAGE:
            raise MqttError(
                Reason.PACKET_TOO_LARGE, f"a message has {len(payload):,} bytes; the limit is 16 MiB"
            )
        is_repeat = qos == 2 and packet_id in self._received
        # At QoS 1 a client that ignores the Receive Maximum is only held back, by `WINDOW`.
        is_full = qos == 2 and len(self._received) >= RECEIVE_MAXIMUM
        if is_full and not is_repeat and self._connection.version == V5:
            text = f"it has over {RECEIVE_MAXIMUM:,} QoS 2 messages in flight; lower the client's window"
            raise MqttError(Reason.RECEIVE_MAXIMUM_EXCEEDED, text)
        current = self._current
        if packet_id and is_repeat:
            current = self._begin(topic, flags, ttl_us, self._stream_of_repeat(topic, packet_id), now)
        elif not (current and current.topic == topic and current.flags == flags and current.ttl_us == ttl_us):
            self.flush(now)
            current = self._begin(topic, flags, ttl_us, self._stream_for(topic), now)
        current.payloads.append(payload)
        current.attributes.append(attributes)
        current.weight += len(body)
        if packet_id:
            current.packet_ids.append(packet_id)
            if qos == 2 and (stream := current.stream):
                self._received[packet_id] = stream.salt, stream.last + len(current.payloads)
        if is_repeat or current.weight > BATCH_BYTES:
            self.flush(now)

    def on_release(self, packet_id: int, now: float) -> None:
        """Answer a PUBREL.

        The client may then use the identifier again, so it is forgotten for good first.
        """
        is_unknown = self._received.pop(packet_id, False) is False and self._connection.version == V5
        self._inherited.discard(packet_id)
        reason = Reason.PACKET_IDENTIFIER_NOT_FOUND if is_unknown else Reason.SUCCESS
        complete = encode_acknowledgement(PacketType.PUBCOMP, packet_id, reason)
        self._state.when_saved(partial(self._connection.send, complete), now)

    def publish_will(self, will: Will, now: float) -> None:
        attributes, ttl_us, _ = attributes_of(will.properties)
        flags = will.qos << QOS_SHIFT | will.retain
        current = self._begin(will.topic, flags, ttl_us, self._stream_for(will.topic), now)
        current.payloads, current.attributes = [will.payload], [attributes]
        self.flush(now)

    def flush(self, now: float) -> None:
        """Publish the messages that have gathered."""
        current, self._current = self._current, None
        if current is None:
            return
        self._weight += current.weight
        self._unanswered.append(current)
        payloads, attributes = current.payloads, current.attributes if any(current.attributes) else []
        self._context.received += len(payloads)
        if (stream := current.stream) is None:
            self._answer(now)
            return
        handling = DeliveryOptions(current.ttl_us, qos=current.qos, retain=bool(current.flags & RETAIN))
        body = encode_batch(
            stream.id, stream.last + 1, stream.last, self._name, Contents(payloads, attributes), handling
        )
        stream.last += len(payloads)
        current.payloads, current.attributes = [b""] * len(payloads), []
        self._unpublished.append((current, stream.salt, Batch(decode_batch_head(body), body, now, now)))
        if current.qos == 2 and current.packet_ids:
            current.awaits_save = True
            self._state.when_saved(partial(self._on_saved, current), now)
        else:
            self._hand_over(now)

    def drop_unacknowledged(self, now: float) -> None:
        """Drop what waits for a save that has failed, so that the will is not stuck behind it.

        The client has no acknowledgement of those messages, so it still has them.
        """
        self._unpublished = deque(each for each in self._unpublished if not each[0].packet_ids)
        self._hand_over(now)

    def end_streams(self) -> None:
        self._backend.end_streams((topic, stream.id) for topic, stream in self._streams.items())

    def _resolve(self, topic: str, alias: int) -> str:
        if not 0 < alias <= TOPIC_ALIAS_MAXIMUM:
            raise MqttError(Reason.TOPIC_ALIAS_INVALID, f"a topic alias must be 1 to {TOPIC_ALIAS_MAXIMUM:,}")
        if topic:
            self._aliases[alias] = topic[:LONGEST_ALIASED]
        elif alias not in self._aliases:
            raise protocol_error(f"the topic alias {alias} has not been set")
        return self._aliases[alias]

    def _begin(
        self, topic: str, flags: int, ttl_us: int | None, stream: _Stream | Answer, now: float
    ) -> _Publication:
        self.flush(now)
        self._current = _Publication(topic, flags, ttl_us, stream)
        return self._current

    def _stream_for(self, topic: str) -> _Stream | Answer:
        """Return the topic's stream, or why the client may not publish there."""
        if stream := self._streams.get(topic):
            return stream
        check_text(topic)
        if not topic or has_wildcard(topic):
            raise MqttError(Reason.TOPIC_NAME_INVALID, "a topic name is empty, or contains '+' or '#'")
        core = self._context.core
        if refusal := topic_refusal(core, self._session, topic):
            return refusal
        if self._streams and len(self._streams) >= self._context.settings.max_client_topics:
            oldest = next(iter(self._streams))
            self._backend.end_streams([(oldest, self._streams.pop(oldest).id)])
        stream = self._streams[topic] = _Stream(core.context.random.getrandbits(64), self._name, topic)
        return stream

    def _stream_of_repeat(self, topic: str, packet_id: int) -> _Stream | Answer:
        """Return where a QoS 2 message stood in its stream, or DONE if it need not be published again."""
        if packet_id not in self._inherited or (position := self._received[packet_id]) is None:
            return DONE
        self._inherited.remove(packet_id)
        if refusal := topic_refusal(self._context.core, self._session, topic):
            return refusal
        return _Stream(position[0], self._name, topic, position[1] - 1)

    def _on_saved(self, publication: _Publication, now: float) -> None:
        publication.awaits_save = False
        self._hand_over(now)

    def _hand_over(self, now: float) -> None:
        while self._unpublished and not self._unpublished[0][0].awaits_save:
            publication, salt, batch = self._unpublished.popleft()
            self._backend.publish(publication.topic, salt, batch, partial(self._on_answer, publication), now)

    def _on_answer(self, publication: _Publication, answer: Answer, now: float) -> None:
        publication.answer = answer
        if answer != DONE and self._streams.get(publication.topic) is publication.stream:
            del self._streams[publication.topic]  # Subscribers would take the hole in it for a loss.
        self._answer(now)

    def _answer(self, now: float) -> None:
        connection, was_full = self._connection, self.is_busy
        while self._unanswered and (answer := self._unanswered[0].answer):
            publication = self._unanswered.popleft()
            self._weight -= publication.weight
            reason, properties = (0, b"") if answer == DONE else self._refuse(publication, answer, now)
            packet_ids, kind = publication.packet_ids, PacketType.PUBACK
            if publication.qos == 2:
                kind = PacketType.PUBREC
                if answer[0] != Code.SHUTTING_DOWN:  # Otherwise the client will send them again.
                    self._note_answered(packet_ids, answer == DONE)
            if packet_ids:
                packets = [encode_acknowledgement(kind, each, reason, properties) for each in packet_ids]
                connection.send(b"".join(packets), now)
        if was_full:
            connection.resume()

    def _note_answered(self, packet_ids: list[int], is_confirmed: bool) -> None:
        for packet_id in packet_ids:
            if not is_confirmed:
                self._received.pop(packet_id, None)
            elif packet_id in self._received:
                self._received[packet_id] = None

    def _refuse(self, publication: _Publication, answer: Answer, now: float) -> tuple[int, bytes]:
        """Return the reason code and properties of the answer, or close if no answer can carry them."""
        connection, (code, text) = self._connection, answer
        if code == Code.SHUTTING_DOWN:
            connection.close(*ending_for(code), now)
            return 0, b""
        self._context.refused += len(publication.payloads)
        reason = reason_for(code, Reason.TOPIC_NAME_INVALID)
        text = f"there is no topic {text!r}" if code == Code.NO_SUCH_TOPIC else text or code_name(code)
        can_be_told = connection.version == V5 and publication.qos > 0
        # Mosquitto's bridges publish their state under $SYS, and would reconnect for ever if they were
        # closed.
        if can_be_told or publication.topic.startswith("$") or connection.is_closed:
            connection.log(reason.words, f"had a message refused: {text}")
        else:
            connection.close(reason, f"a message was refused: {text}", now)
        if not can_be_told:
            return 0, b""
        # Some clients cannot parse a PUBACK that has properties, so only those that ask get the text.
        return reason, connection.reason_string(text) if connection.asks_for_reasons else b""
