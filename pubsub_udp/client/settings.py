"""A client's settings are checked as they are made."""

from dataclasses import dataclass, field

from pubsub_udp.arguments import check_number
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_name
from pubsub_udp.transport.link_options import DEFAULT_KEEPALIVE, check_link_options, keepalive_for
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from pubsub_udp.wire.header import MAX_DATAGRAM, MAX_NICE, MIN_NICE


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    name: str
    mtu: int = MAX_DATAGRAM
    keepalive: float = DEFAULT_KEEPALIVE
    link: str = "default"
    repair: str | None = None  # None leaves it to the broker
    capabilities: int = ALL_CAPABILITIES  # The simulator leaves some out, to mix releases.
    nice: int = 0
    secret: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_name(self.name, "client name")
        for name in ("mtu", "nice", "keepalive"):
            check_number(name, getattr(self, name))
        repair = "auto" if self.repair is None else self.repair
        check_link_options(self.link, repair, self.mtu, self.keepalive, "keepalive")
        object.__setattr__(self, "keepalive", keepalive_for(self.link, self.keepalive))
        if type(self.nice) is not int or not MIN_NICE <= self.nice <= MAX_NICE:
            raise InvalidArgument(
                f"nice must be a whole number from {MIN_NICE} to {MAX_NICE}, not {self.nice!r}"
            )
