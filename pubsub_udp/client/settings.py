"""A client's settings."""

from dataclasses import dataclass, field

from pubsub_udp.arguments import check_number
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_name
from pubsub_udp.transport.listener import LONGEST_KEEPALIVE, SHORTEST_KEEPALIVE
from pubsub_udp.wire.header import MAX_DATAGRAM, MAX_NICE, MIN_DATAGRAM_LIMIT, MIN_NICE


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    name: str
    mtu: int = MAX_DATAGRAM
    keepalive: float = 1.0
    nice: int = 0
    secret: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_name(self.name, "client name")
        for name in ("mtu", "nice", "keepalive"):
            check_number(name, getattr(self, name))
        if not isinstance(self.mtu, int) or not MIN_DATAGRAM_LIMIT <= self.mtu <= MAX_DATAGRAM:
            raise InvalidArgument(
                "mtu, the largest datagram, must be a whole number from"
                f" {MIN_DATAGRAM_LIMIT} to {MAX_DATAGRAM}, not {self.mtu}"
            )
        if type(self.nice) is not int or not MIN_NICE <= self.nice <= MAX_NICE:
            raise InvalidArgument(
                f"nice must be a whole number from {MIN_NICE} to {MAX_NICE}, not {self.nice!r}"
            )
        if not SHORTEST_KEEPALIVE <= self.keepalive <= LONGEST_KEEPALIVE:
            raise InvalidArgument(
                f"keepalive must be {SHORTEST_KEEPALIVE:g} to {LONGEST_KEEPALIVE:g} s, not {self.keepalive}"
            )
