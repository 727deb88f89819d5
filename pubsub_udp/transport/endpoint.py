"""Does the work that the dialer and the listener share: it turns reads into datagrams, and counts drops."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.node import Path, Transmit
from pubsub_udp.wire.compact import encode_first_head, plain_tail
from pubsub_udp.wire.datagram import (
    PLAIN_HEAD,
    connection_of,
    decode_datagram,
    encode_plain,
    is_compact,
    read_head,
)
from pubsub_udp.wire.header import CONTROL_CHANNEL, FROM_LISTENER, UNNUMBERED, Kind
from pubsub_udp.wire.packet import Datagram
from pubsub_udp.wire.runs import find_runs
from pubsub_udp.wire.sealing import Cipher, is_sealed, unseal


@dataclass
class Drops:
    malformed: int = 0
    stray: int = 0  # well-formed, but for no connection or from a wrong address


class Endpoint(ABC):
    def __init__(self, is_listener: bool) -> None:
        self.drops = Drops()
        self.has_keys = False
        self._is_listener = is_listener
        self._replies: list[Transmit] = []

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        if len(data) <= segment_size:
            self._receive_one(data, path, now)
        else:
            for piece in find_runs(data, segment_size, self._cipher_for):
                self._receive_one(piece, path, now)

    def _receive_one(self, piece: Datagram | bytes, path: Path, now: float) -> None:
        try:
            datagram = piece if isinstance(piece, Datagram) else self._decode(piece)
            if datagram.from_listener == self._is_listener:
                self.drops.stray += 1  # answering our own kind could start an endless exchange
            else:
                self._on_datagram(datagram, path, now)
        except MalformedPacket:
            self.drops.malformed += 1

    def _decode(self, data: bytes) -> Datagram:
        if not is_sealed(data):
            if self.has_keys and self._cipher_for(data) and read_head(data)[0] not in UNNUMBERED:
                raise MalformedPacket("a datagram of a sealed connection is not sealed")
            return decode_datagram(data)
        if cipher := self._cipher_for(data):
            return decode_datagram(unseal(data, cipher))
        # There is no key for it, so pass on only its head. The answer says that its connection is unknown.
        _, flags, connection, number = read_head(data)
        if self._connection_with(connection):
            raise MalformedPacket("a datagram of a connection without a key is sealed")
        return decode_datagram(
            _empty(Kind.HEARTBEAT, connection, number, flags & FROM_LISTENER, is_compact(data))
        )

    def _cipher_for(self, data: bytes) -> Cipher | None:
        connection = self._connection_with(connection_of(data)) if self.has_keys else None
        return connection.ciphers.receiving if connection and connection.ciphers else None

    @abstractmethod
    def _connection_with(self, connection_id: int) -> Connection | None: ...

    @abstractmethod
    def _on_datagram(self, datagram: Datagram, path: Path, now: float) -> None: ...

    def _send_unnumbered(
        self, kind: int, connection: int, number: int, path: Path, body: bytes = b"", pad_to: int = 0
    ) -> None:
        flags = FROM_LISTENER if self._is_listener else 0
        body = body.ljust(pad_to - PLAIN_HEAD.size, b"\0")
        data = encode_plain(kind, CONTROL_CHANNEL, connection, number, flags, body)
        self._replies.append(Transmit.single(data, path))

    def _send_reset(self, datagram: Datagram, path: Path) -> None:
        """Answer in the datagram's own form, so that the answer is never the larger."""
        flags = FROM_LISTENER if self._is_listener else 0
        data = _empty(Kind.RESET, datagram.connection, datagram.number, flags, bool(datagram.compact))
        self._replies.append(Transmit.single(data, path))

    def _take_replies(self) -> list[Transmit]:
        replies, self._replies = self._replies, []
        return replies


def _empty(kind: int, connection: int, number: int, flags: int, is_compact: bool) -> bytes:
    if is_compact:
        return encode_first_head(kind, CONTROL_CHANNEL, 0, flags, connection, 0, number) + plain_tail(b"")
    return encode_plain(kind, CONTROL_CHANNEL, connection, number, flags)
