"""What the two ends of the transport share: turning reads into datagrams, and counting what they drop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.node import Path, Transmit
from pubsub_udp.wire.datagram import PLAIN_HEAD, Datagram, decode_datagram, encode_plain, segments
from pubsub_udp.wire.header import CONTROL_CHANNEL, FROM_LISTENER
from pubsub_udp.wire.runs import decode_run


@dataclass
class Drops:
    malformed: int = 0
    stray: int = 0  # well-formed, but for no connection or from a wrong address


class Endpoint(ABC):
    def __init__(self, is_listener: bool) -> None:
        self.drops = Drops()
        self._is_listener = is_listener
        self._replies: list[Transmit] = []

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        run = decode_run(data, segment_size) if len(data) > segment_size else None
        for piece in [run] if run else segments(data, segment_size):
            try:
                datagram = piece if isinstance(piece, Datagram) else decode_datagram(piece)
                if datagram.from_listener == self._is_listener:
                    self.drops.stray += 1  # answering our own kind could start an endless exchange
                else:
                    self._on_datagram(datagram, path, now)
            except MalformedPacket:
                self.drops.malformed += 1

    @abstractmethod
    def _on_datagram(self, datagram: Datagram, path: Path, now: float) -> None: ...

    def _send_unnumbered(
        self, kind: int, connection: int, number: int, path: Path, body: bytes = b"", pad_to: int = 0
    ) -> None:
        flags = FROM_LISTENER if self._is_listener else 0
        body = body.ljust(pad_to - PLAIN_HEAD.size, b"\0")
        data = encode_plain(kind, CONTROL_CHANNEL, connection, number, flags, body)
        self._replies.append(Transmit.single(data, path))

    def _take_replies(self) -> list[Transmit]:
        replies, self._replies = self._replies, []
        return replies
