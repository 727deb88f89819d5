"""`ClassicClient` is the client of the classic dialect, which sends one packet at a time.

It has the same publisher, subscriber and requests as the windowed client. Whenever its link is idle, it turns
the next request or message into classic packets. It wraps each publication that arrives as a batch of one
message, so that the inbox needs no special case.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any, Final, NoReturn

from pubsub_udp.client.checks import Payload, as_bytes
from pubsub_udp.client.classic_link import ClassicLink, ClassicRequest
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.publisher import Publisher
from pubsub_udp.client.reachability import Reachability
from pubsub_udp.client.requests import PendingRequest, Requests
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.statistics import statistics_of
from pubsub_udp.client.stream import Stream
from pubsub_udp.client.subscriber import Subscriber
from pubsub_udp.client.unavailability import UnavailabilityTracker
from pubsub_udp.errors import InvalidArgument, MessageTooLarge, PubSubError
from pubsub_udp.matching.names import check_classic_topic
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.node import NEVER, Address, Logger, Path, SendError, Transmit
from pubsub_udp.wire import classic
from pubsub_udp.wire.attributes import Value
from pubsub_udp.wire.batch import Contents, decode_batch, encode_batch
from pubsub_udp.wire.classic import MAX_TEXT, ClassicPacket
from pubsub_udp.wire.control import Code, Creation, Outcome, Subscribe, Unsubscribe
from pubsub_udp.wire.datagram import segments
from pubsub_udp.wire.header import MAX_DATAGRAM, Kind

# Subscriptions are renewed this often, because a broker that has restarted or dropped us does not say so.
RENEWAL_INTERVAL: Final = 5.0
MAX_WAITING: Final = 10_000  # messages per subscription
NO_ANSWER: Final = "it does not answer, or has the classic dialect off"
_CREATION_CODES: Final = {
    classic.CREATED: Code.OK,
    classic.ALREADY_EXISTS: Code.ALREADY_EXISTS,
    classic.NO_SUCH_TOPIC: Code.LIMIT,  # The dialect has no other answer for a limit.
}


class _ClassicPublisher(Publisher):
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
        text = as_bytes(payload)
        if len(text) > MAX_TEXT:
            raise MessageTooLarge(
                f"the message has {len(text):,} bytes; the classic dialect carries {MAX_TEXT:,}"
            )
        if b"\0" in text or attributes or ttl is not None or to is not None:
            raise InvalidArgument("the classic dialect carries no NUL byte, attribute, ttl or recipient")
        if retain:
            raise InvalidArgument("the classic dialect has no retained messages")
        return super().publish(topic, text, None, now)

    def would_accept(self, topic: str) -> bool:
        return False  # Only its own `publish` checks the classic dialect's limits.

    def check_topic(self, topic: str) -> None:
        check_classic_topic(topic)


class ClassicClient:
    def __init__(
        self,
        settings: ClientSettings,
        brokers: Destination | Sequence[Address],
        random: Random,
        log: Logger | None = None,
    ) -> None:
        self.brokers = Destination.of(brokers)
        self.reachability = Reachability(self.brokers, log, NO_ANSWER)
        self.changed: set[object] = set()
        self.unavailability = UnavailabilityTracker(log)
        self.requests = Requests(self.changed, self.unavailability)
        self.failure: PubSubError | None = None
        self.key_refusal: PubSubError | None = None
        self.on_ack: Callable[[Acknowledgement], object] | None = None
        self.publisher: Publisher = _ClassicPublisher(settings.name, random, self.changed)
        self.subscriber = Subscriber(self.requests, self.changed, log, check_classic_topic)
        # Start at a random sequence, so that a restart on the same port is not taken for a retransmission.
        self._link = ClassicLink(
            self.brokers, settings.mtu == MAX_DATAGRAM, random.randrange(255), self._on_publication
        )
        self._link.on_ack = self._on_ack
        self.drops = self._link.drops
        self._numbers: dict[str, int] = {}
        self._names: list[str] = []  # by number
        self._bound: set[str] = set()
        self._subscribed: dict[str, int] = {}  # by topic: the number of messages received
        self._renew_at = NEVER
        self._closed = False

    @property
    def is_connected(self) -> bool:
        return True  # The dialect has no connections.

    @property
    def is_closed(self) -> bool:
        return self._closed and not self._link.queue

    @property
    def has_output(self) -> bool:
        return False

    def unthrottle(self) -> None:
        """Do nothing, since this dialect never holds a packet back for a later poll."""

    def close(self, now: float, failed: bool = False) -> None:
        self._closed = True
        self._link.abandon_requests(now)
        self.subscriber.subscriptions.clear()
        self._unsubscribe_unwanted()

    def windowed(self, feature: str) -> NoReturn:
        raise InvalidArgument(f"the classic dialect has no {feature}; leave out --classic (classic=True)")

    def create_topic(self, name: str, now: float, history: int | None = None) -> PendingRequest:
        check_classic_topic(name)
        if history is not None:
            self.windowed("history")
        return self.requests.create_topic(name, None, now)

    def statistics(self) -> dict[str, Any]:
        return statistics_of(self.is_connected, self.drops)

    def why_silent(self) -> str:
        return self.reachability.why_silent(self.brokers.addresses)

    def advice(self) -> str:
        return self.reachability.advice(self.brokers.addresses)

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        reachability = self.reachability
        reachability.port_closed, reachability.has_been_answered = False, True
        reachability.send_errors.on_heard(path.remote)
        for datagram in segments(data, segment_size):
            self._link.receive(datagram, path, now)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self.reachability.port_closed = True

    def send_failed(self, error: SendError, now: float) -> None:
        self.reachability.on_send_failed(error, now)

    def poll(self, now: float) -> list[Transmit]:
        self.reachability.send_errors.expire(now)
        while not self._link.queue and not self._closed and self._enqueue_next(now):
            pass
        if self.is_closed:
            self.changed.add(self)
        return self._link.poll(now)

    def deadline(self) -> float:
        return self._link.deadline() if self._link.queue or self._closed else self._renew_at

    def _enqueue_next(self, now: float) -> bool:
        """Queue the packets of the next piece of work, and return whether there was any."""
        if self.requests.pending:
            self._enqueue_request(next(iter(self.requests.pending.values())), now)
        elif now >= self._renew_at:
            self._renew_at = now + RENEWAL_INTERVAL if self._subscribed else NEVER
            for name in self._subscribed:
                self._enqueue(Kind.SUBSCRIPTION, name)
        elif self.publisher.busy:
            stream = next(iter(self.publisher.busy))
            self.publisher.busy[stream] = self.publisher.busy.pop(stream)  # Topics take turns.
            if record := stream.take(now):
                head, contents = decode_batch(record.body)
                self._publish(stream, head.last, contents.payloads[0], may_rebind=stream.topic in self._bound)
        else:
            return False
        return True

    def _enqueue_request(self, pending: PendingRequest, now: float) -> None:
        def conclude(code: Code, now: float, text: str = "") -> None:
            self.requests.conclude(Outcome(pending.number, code, text.encode()), now)

        def on_subscribed(name: str, answer: bytes, now: float) -> None:
            if answer == classic.SUBSCRIBED:
                self._subscribed[name] = 0
                self._renew_at = min(self._renew_at, now + RENEWAL_INTERVAL)
            elif answer == classic.NO_SUCH_TOPIC:
                conclude(Code.NO_SUCH_TOPIC, now, name)
            else:
                conclude(Code.UNAVAILABLE, now, answer.decode(errors="replace"))

        def on_created(answer: bytes, now: float) -> None:
            if answer in _CREATION_CODES:
                conclude(_CREATION_CODES[answer], now)
            else:
                conclude(Code.UNAVAILABLE, now, answer.decode(errors="replace"))

        # A request of several steps comes here again after each step, until none is left.
        match pending.make(pending.number, now):
            case Creation(name=name):
                self._enqueue(Kind.CREATION, name, on_created)
            case Subscribe(patterns=names) if missing := [
                name for name in names if name not in self._subscribed
            ]:
                self._enqueue(Kind.SUBSCRIPTION, missing[0], partial(on_subscribed, missing[0]))
            case Unsubscribe() if self._unsubscribe_unwanted():
                pass
            case _:
                conclude(Code.OK, now)

    def _unsubscribe_unwanted(self) -> bool:
        wanted = {name for each in self.subscriber.subscriptions.values() for name in each.patterns}
        unwanted = [name for name in self._subscribed if name not in wanted]
        for name in unwanted:
            del self._subscribed[name]
            self._enqueue(Kind.UNSUBSCRIPTION, name)
        return bool(unwanted)

    def _publish(self, stream: Stream, index: int, text: bytes, may_rebind: bool) -> None:
        def on_answer(answer: bytes, now: float) -> None:
            if answer == classic.PUBLISHED:
                self.publisher.confirm(stream, index)
                return
            self._bound.discard(stream.topic)
            if may_rebind:  # The broker may have restarted, and forgotten our number for the topic.
                self._publish(stream, index, text, may_rebind=False)
            else:
                self.publisher.fail(stream, f"the broker answered {answer.decode(errors='replace')!r}", now)

        if stream.topic not in self._bound:
            self._bound.add(stream.topic)
            self._enqueue(Kind.CREATION, stream.topic)
        self._link.queue.append(
            ClassicRequest(Kind.PUBLICATION, self._numbers[stream.topic], text, on_answer)
        )

    def _enqueue(
        self, kind: Kind, name: str, on_answer: Callable[[bytes, float], None] | None = None
    ) -> None:
        if name not in self._numbers:
            self._numbers[name] = len(self._names)
            self._names.append(name)
        on_answer = on_answer or (lambda answer, now: None)
        self._link.queue.append(ClassicRequest(kind, self._numbers[name], name.encode(), on_answer))

    def _on_ack(self, acknowledgement: Acknowledgement) -> None:
        if self.on_ack:
            self.on_ack(acknowledgement)

    def _on_publication(self, packet: ClassicPacket, now: float) -> bool:
        """Deliver a publication to the inboxes, and return whether to acknowledge it."""
        name = self._names[packet.topic] if packet.topic < len(self._names) else ""
        inboxes = [each.inbox for each in self.subscriber.subscriptions.values() if name in each.patterns]
        if any(inbox.waiting_batches >= MAX_WAITING for inbox in inboxes):
            return False
        if name not in self._subscribed:
            return not inboxes  # It overtook a MESSAGE that was lost, and the broker will send it again.
        previous = self._subscribed[name]
        self._subscribed[name] += 1
        body = encode_batch(packet.topic + 1, previous + 1, previous, b"", Contents([packet.text]))
        for inbox in inboxes:
            inbox.put_batch(name, body, now, lambda credit, now: None, now)
        return True
