"""A client as the broker's tables know it."""

from typing import Final

from pubsub_udp.broker.keys import Key
from pubsub_udp.broker.limits import Quota
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import NEVER, format_address
from pubsub_udp.wire.control import OUTCOME, Outcome
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.header import Kind

MAX_UNREAD_OUTCOMES: Final = 256 << 20  # bytes


class Member:
    def __init__(self, rts: Rts, key: Key | None) -> None:
        self.key = key
        self.quota = Quota()
        self.name = rts.name
        self.instance = rts.instance
        self.nice = rts.nice
        self.is_returning = rts.returning  # it came from a session that this broker does not have
        self.peer: Peer | None = None
        self.watched_until = -NEVER  # if it is away by then, it has not heard that its name has moved
        self._last_peer_away_at = 0.0
        self._last_address = ""

    @property
    def key_name(self) -> str:
        return self.key.name if self.key else ""

    @property
    def away_at(self) -> float:
        return self.peer.away_at if self.peer else self._last_peer_away_at

    @property
    def address(self) -> str:
        return format_address(self.peer.connection.path.remote) if self.peer else self._last_address

    def may_see(self, topic: str) -> bool:
        return self.key is None or self.key.may_see(topic)

    def may_manage(self, key_name: str | None) -> bool:
        """Whether it may see and delete what that key has made."""
        return self.key is None or self.key.admin or key_name == self.key.name

    def disconnect(self) -> None:
        if self.peer:
            self._last_peer_away_at, self._last_address = self.away_at, self.address
            self.peer.handler = None
            self.peer = None

    def tell(self, outcome: Outcome, now: float) -> None:
        if self.peer:
            self.peer.connection.send_control(Kind.MESSAGE, OUTCOME.encode(outcome), now)
