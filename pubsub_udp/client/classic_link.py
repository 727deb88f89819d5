"""The classic link sends one request at a time, and repeats it until the broker's MESSAGE answers it."""

from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.endpoint import Drops
from pubsub_udp.transport.node import Path, Transmit, same_address
from pubsub_udp.transport.stop_and_wait import StopAndWait
from pubsub_udp.wire.classic import ClassicPacket, classic_ack, decode_classic, encode_classic, next_sequence
from pubsub_udp.wire.header import Kind

TRIES_FOR_EACH_BROKER: Final = 3


class ClassicRequest(NamedTuple):
    kind: Kind
    topic: int
    text: bytes
    on_answer: Callable[[bytes, float], None]


class ClassicLink:
    def __init__(
        self,
        brokers: Destination,
        padded: bool,
        first_sequence: int,
        on_publication: Callable[[ClassicPacket, float], bool],
    ) -> None:
        """`on_publication` returns whether it had room. If not, the broker gets no ACK and tries again."""
        self.queue: deque[ClassicRequest] = deque()  # The first request is in flight.
        self.drops = Drops()
        self.on_ack: Callable[[Acknowledgement], None] = lambda acknowledgement: None
        self._brokers = brokers
        self._paths = deque(Path(address) for address in brokers.addresses)  # The first path is in use.
        self._padded = padded
        self._on_publication = on_publication
        self._sequence = first_sequence
        self._sender = StopAndWait()
        self._unacked: ClassicPacket | None = None
        self._acks: list[Transmit] = []
        self._last_publication: ClassicPacket | None = None

    def abandon_requests(self, now: float) -> None:
        self.queue.clear()
        self._sender.finish(now)

    def receive(self, data: bytes, path: Path, now: float) -> None:
        try:
            packet = decode_classic(data)
        except MalformedPacket:
            self.drops.malformed += 1
            return
        if not self._paths or not same_address(path.remote, self._paths[0].remote):
            self.drops.stray += 1
        elif packet.kind == Kind.ACK:
            if (asked := self._unacked) and packet[1:] == asked[1:]:
                self._unacked = None
                self.on_ack(
                    Acknowledgement(Kind(asked.kind).name, asked.sequence, now - self._sender.started_at)
                )
        elif self._accept(packet, now):
            self._acks.append(Transmit.single(classic_ack(data), self._paths[0]))

    def _accept(self, packet: ClassicPacket, now: float) -> bool:
        asked = self._sender.packet
        if packet.kind == Kind.PUBLICATION and (not packet.sequence or packet != self._last_publication):
            if not self._on_publication(packet, now):
                return False
            self._last_publication = packet
        elif packet.kind == Kind.MESSAGE and asked and packet.sequence in (0, asked.sequence):
            self._sender.finish(now)
            self.queue.popleft().on_answer(packet.text, now)
        return True

    def poll(self, now: float) -> list[Transmit]:
        transmits, self._acks = self._acks, []
        if self._sender.packet is None and self.queue:
            kind, topic, text, _ = self.queue[0]
            self._sequence = next_sequence(self._sequence)
            self._unacked = ClassicPacket(kind, self._sequence, topic, text)
            self._sender.start(self._unacked, now)
        if packet := self._sender.due(now):
            if self._sender.tries > 1 or not self._paths:
                self._choose_broker()
            if self._paths:  # There is none until a host name has been found.
                transmits.append(Transmit.single(encode_classic(packet, self._padded), self._paths[0]))
        return transmits

    def _choose_broker(self) -> None:
        """Look the names up again, and move to the next broker once this one has had its tries.

        The dialect has no handshake, so only an unanswered request shows that a broker is gone.
        """
        self._brokers.refresh()
        in_use = self._paths[0] if self._paths else None
        self._paths = deque(Path(address) for address in self._brokers.addresses)
        if in_use and in_use in self._paths:
            has_had_its_tries = self._sender.tries % TRIES_FOR_EACH_BROKER == 1
            self._paths.rotate(-self._paths.index(in_use) - has_had_its_tries)

    def deadline(self) -> float:
        return self._sender.deadline
