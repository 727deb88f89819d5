"""What the broker remembers of one classic client, and the publications on their way to it."""

from collections import deque
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.cluster import Federation
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.transport.node import NEVER, Path, format_address
from pubsub_udp.transport.stop_and_wait import StopAndWait
from pubsub_udp.wire.batch import decode_batch
from pubsub_udp.wire.classic import ClassicPacket, encode_classic, fits_classic, next_sequence
from pubsub_udp.wire.header import Kind

MAX_QUEUED: Final = 10_000  # messages
SILENCE: Final = 10.0


class ClassicCounts:
    def __init__(self) -> None:
        self.skipped = 0  # messages that the dialect cannot carry, or that expired
        self.overflowed = 0


class ClassicPeer:
    def __init__(
        self, path: Path, counts: ClassicCounts, busy: dict["ClassicPeer", None], federation: Federation
    ) -> None:
        self.path = path
        self.padded = False
        self.last_request: ClassicPacket | None = None
        self.last_answer = b""
        self.bound_topics: dict[int, str] = {}
        self.streams: dict[str, tuple[int, int]] = {}  # by topic: stream id and last index
        self.subscribed: dict[str, int] = {}  # with the number that it gave the topic
        self.quiet_until = 0.0  # so that no publication overtakes "Subscription successful."
        self._counts = counts
        self._busy = busy
        self._federation = federation
        self._queue: deque[tuple[str, bytes, float]] = deque()
        self._sender = StopAndWait()
        self._sequence = 0

    def put(self, topic: str, batch: Batch, now: float) -> None:
        payloads = decode_batch(batch.body)[1].payloads
        expires_at = batch.expires_at
        fitting = [(topic, payload, expires_at) for payload in payloads if fits_classic(payload)]
        self._counts.skipped += len(payloads) - len(fitting)
        self._queue += fitting
        while len(self._queue) > MAX_QUEUED:
            self._queue.popleft()
            self._counts.overflowed += 1
        self._busy[self] = None

    def topic_dropped(self, topic: str) -> None:
        self.unsubscribe(topic)

    def subscribe(self, topic: str, number: int) -> None:
        if topic not in self.subscribed:
            self._tell_others(topic, True)
        self.subscribed[topic] = number

    def _tell_others(self, topic: str, present: bool) -> None:
        self._federation.on_subscription(format_address(self.path.remote), topic, EVERYTHING, present)

    def unsubscribe(self, topic: str) -> None:
        del self.subscribed[topic]
        self._tell_others(topic, False)
        self._queue = deque(entry for entry in self._queue if entry[0] != topic)

    def on_ack(self, ack: ClassicPacket, now: float) -> None:
        sent = self._sender.packet
        if sent and ack.text == sent.text and ack.sequence in (0, sent.sequence):
            self._sender.finish(now)

    def is_silent(self, now: float) -> bool:
        return self._sender.packet is not None and now - self._sender.started_at >= SILENCE

    def next_datagram(self, now: float) -> bytes | None:
        while self._queue and self._queue[0][2] <= now:
            self._queue.popleft()
            self._counts.skipped += 1
        if self._sender.packet is None and self._queue and now >= self.quiet_until:
            topic, text, _ = self._queue.popleft()
            self._sequence = next_sequence(self._sequence)
            self._sender.start(
                ClassicPacket(Kind.PUBLICATION, self._sequence, self.subscribed[topic], text), now
            )
        packet = self._sender.due(now)
        return encode_classic(packet, self.padded) if packet else None

    def deadline(self) -> float:
        if self._sender.packet is None:
            return self.quiet_until if self._queue else NEVER
        return self._sender.deadline
