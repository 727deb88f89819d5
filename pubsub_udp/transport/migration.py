"""Follows a client to a new address, once the client has proved that it is there.

Until then its datagrams are held, not processed, so a stray copy of one cannot disturb the connection.
"""

from typing import Final

from pubsub_udp.transport.node import NEVER, Path
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.packet import Datagram

HELD_BYTES: Final = 256 << 10
CHALLENGE_INTERVAL: Final = 0.001


class PathValidation:
    """Tracks the challenge to one new address, and holds the datagrams that have come from there."""

    def __init__(self, path: Path, token: int) -> None:
        self.path = path
        self.token = token
        self.held: list[Datagram] = []
        self._held_bytes = 0
        self._challenge_at = -NEVER

    def is_answered_by(self, datagram: Datagram) -> bool:
        """Return whether the datagram has the token in a HEARTBEAT, which only the real client can seal."""
        token = self.token.to_bytes(8)
        return any(packet.kind == Kind.HEARTBEAT and packet.body == token for packet in datagram.packets)

    def hold(self, datagram: Datagram, now: float) -> bool:
        """Keep the datagram if there is room, and return whether to send a CHALLENGE."""
        if self._held_bytes + datagram.size <= HELD_BYTES:
            self.held.append(datagram)
            self._held_bytes += datagram.size
        if now < self._challenge_at:
            return False
        self._challenge_at = now + CHALLENGE_INTERVAL
        return True
