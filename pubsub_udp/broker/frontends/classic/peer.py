"""What the broker remembers of one classic client. It is also the sink of that client's session.

The dialect carries one short message at a time and cannot express a gap. So the peer empties the core's
queues at each poll into a queue of its own, never holds a publisher back, and only counts what it drops.
That queue has its own limit, so the core's limits for queues do not apply.
"""

from collections import deque
from collections.abc import Iterable
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Backlog, Subscription
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.transport.node import NEVER, Path, format_address
from pubsub_udp.transport.stop_and_wait import StopAndWait
from pubsub_udp.wire.batch import decode_batch
from pubsub_udp.wire.classic import ClassicPacket, encode_classic, fits_classic, next_sequence
from pubsub_udp.wire.control import GapReason, Subscribe
from pubsub_udp.wire.header import Kind

MAX_QUEUED: Final = 10_000  # messages
SILENCE: Final = 10.0


class ClassicCounts:
    def __init__(self) -> None:
        self.skipped = 0  # These messages expired, or the dialect cannot carry them.
        self.overflowed = 0


class ClassicPeer:
    def __init__(
        self,
        path: Path,
        counts: ClassicCounts,
        busy: dict["ClassicPeer", None],
        core: BrokerCore,
        backlog: Backlog,
    ) -> None:
        self.session = Session(format_address(path.remote), 0, self)
        self.path = path
        self.padded = False
        self.last_request: ClassicPacket | None = None
        self.last_answer = b""
        self.bound_topics: dict[int, str] = {}
        self.streams: dict[str, tuple[int, int]] = {}  # by topic: stream id and last index
        self.subscribed: dict[str, tuple[int, Subscription]] = {}  # with the number that it gave the topic
        self.quiet_until = 0.0  # No publication may overtake "Subscription successful."
        self._counts = counts
        self._busy = busy
        self._core = core
        self._offered: deque[DeliveryQueue] = deque()  # There is an entry for each item.
        self._last_subscription = 0
        self._backlog = backlog
        self._queue: deque[tuple[str, bytes, float]] = deque()
        self._sender = StopAndWait()
        self._sequence = 0

    def offer(self, queue: DeliveryQueue) -> None:
        self._offered.append(queue)
        self._busy[self] = None

    def withdraw(self, queue: DeliveryQueue, now: float) -> None:
        self._offered = deque(each for each in self._offered if each is not queue)

    def is_responsive(self, now: float) -> bool:
        return True

    def has_made_room(self, queues: Iterable[DeliveryQueue]) -> bool:
        return True

    def subscribe(self, topic: str, number: int, now: float) -> None:
        if topic in self.subscribed:
            subscription = self.subscribed[topic][1]
        else:
            self._last_subscription += 1
            request = Subscribe(0, self._last_subscription, [topic])
            subscription = self._core.subscriptions.add(self.session, request, EVERYTHING, now, self._backlog)
        self.subscribed[topic] = number, subscription

    def unsubscribe(self, topic: str, now: float) -> None:
        self._core.subscriptions.remove(self.subscribed.pop(topic)[1], now)
        self._queue = deque(entry for entry in self._queue if entry[0] != topic)

    def take_offered(self, now: float) -> None:
        while self._offered:
            queue = self._offered.popleft()
            if (item := queue.take(now)) is None:
                continue
            queue.acknowledge(now)
            # A classic name may hold a + or a #, which the core takes for a wildcard.
            if (
                queue.topic not in self.subscribed
                or self.subscribed[queue.topic][1].number != queue.subscription
            ):
                continue
            if isinstance(item, Batch):
                self._add(queue.topic, item)
            elif item.reason == GapReason.TOPIC_DROPPED:
                self.unsubscribe(queue.topic, now)
            elif item.reason == GapReason.EXPIRED:
                self._counts.skipped += item.missed

    def _add(self, topic: str, batch: Batch) -> None:
        payloads, expires_at = decode_batch(batch.body)[1].payloads, batch.expires_at
        fitting = [(topic, payload, expires_at) for payload in payloads if fits_classic(payload)]
        self._counts.skipped += len(payloads) - len(fitting)
        self._queue += fitting
        while len(self._queue) > MAX_QUEUED:
            self._queue.popleft()
            self._counts.overflowed += 1

    def on_ack(self, ack: ClassicPacket, now: float) -> None:
        sent = self._sender.packet
        if sent and ack.text == sent.text and ack.sequence in (0, sent.sequence):
            self._sender.finish(now)

    def is_silent(self, now: float) -> bool:
        return self._sender.packet is not None and now - self._sender.started_at >= SILENCE

    def next_datagram(self, now: float) -> bytes | None:
        self.take_offered(now)
        while self._queue and self._queue[0][2] <= now:
            self._queue.popleft()
            self._counts.skipped += 1
        if self._sender.packet is None and self._queue and now >= self.quiet_until:
            topic, text, _ = self._queue.popleft()
            self._sequence = next_sequence(self._sequence)
            self._sender.start(
                ClassicPacket(Kind.PUBLICATION, self._sequence, self.subscribed[topic][0], text), now
            )
        packet = self._sender.due(now)
        return encode_classic(packet, self.padded) if packet else None

    def deadline(self) -> float:
        if self._sender.packet is None:
            return self.quiet_until if self._queue or self._offered else NEVER
        return self._sender.deadline
