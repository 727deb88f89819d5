"""A broker's settings and limits."""

from dataclasses import dataclass, fields
from math import ceil
from typing import Final

from pubsub_udp.arguments import LARGEST_INTEGER
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import MAX_FILTER_LENGTH
from pubsub_udp.matching.names import check_name
from pubsub_udp.transport.cursors import MAX_CURSORS
from pubsub_udp.transport.link_options import DEFAULT_KEEPALIVE, check_link_options, keepalive_for
from pubsub_udp.wire.control import MAX_HISTORY
from pubsub_udp.wire.handshake import Routing
from pubsub_udp.wire.header import MAX_DATAGRAM

MAX_COPIES: Final = 255
ROUTINGS: Final = {each.name.lower(): each for each in Routing if each}


@dataclass(frozen=True, kw_only=True)
class BrokerSettings:
    name: str = "broker"
    routing: str = "advertise"
    covering: bool = True
    rendezvous: str = ""  # This broker should be the root of the network's tree.
    copies: int = 3
    peer_keepalive: float = DEFAULT_KEEPALIVE  # A ring halves it, to fail over within 3 s.
    link: str = "default"  # This is the kind of link to its peers.
    repair: str = "auto"  # It holds for peers, and for clients that do not choose.
    mtu: int = MAX_DATAGRAM
    classic: bool = True
    strict_topics: bool = False
    overflow: str = "wait"  # "drop" overrules the subscriptions that ask to be waited for.
    history: int = 0  # It holds for topics that were not created with their own depth.
    keep: float = 0.0  # The log keeps every message for so long, for subscriptions that start from a time.
    grace: float = 120.0
    stall_time: float = 5.0  # A subscriber that takes nothing for so long is not waited for.
    queue_bytes: int = 64 << 20
    total_queue_bytes: int = 1 << 30
    replay_bytes: int = 32 << 20
    replay_time: float = 30.0
    history_bytes: int = 64 << 20  # for each topic
    total_history_bytes: int = 1 << 30
    retention_messages: int = 100_000_000  # These three hold for each topic of a store or a ring.
    retention_bytes: int = 1 << 30
    retention_age: float = 30 * 86400.0
    total_retention_bytes: int = 8 << 30
    durable_expiry: float = 0.0  # A durable subscription may go unused for so long; 0 is for ever.
    max_durable: int = 100_000
    max_clients: int = 100_000
    max_peers: int = 1000  # links to other brokers
    max_topics: int = 1_000_000
    max_client_topics: int = 100_000
    max_subscriptions: int = 100_000  # patterns, for each client
    max_filter_length: int = MAX_FILTER_LENGTH
    max_streams: int = MAX_CURSORS
    handshake_rate: float = 5000.0  # handshakes per second
    total_reassembly_bytes: int = 1 << 30
    max_advertisements: int = 100_000  # for each client
    max_commands: int = 10_000  # for each client
    total_retained_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        check_name(self.name, "broker name")
        if self.overflow not in ("wait", "drop"):
            raise InvalidArgument(f"overflow must be 'wait' or 'drop', not {self.overflow!r}")
        if self.routing not in ROUTINGS:
            raise InvalidArgument(f"routing must be one of {', '.join(ROUTINGS)}, not {self.routing!r}")
        if self.rendezvous != "":
            check_name(self.rendezvous, "rendezvous broker's name")
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type in (int, float) and not (isinstance(value, int | float) and value >= 0):
                raise InvalidArgument(f"{name} must be a number of at least 0, not {value!r}")
        object.__setattr__(self, "retention_age", self.retention_age and max(self.retention_age, self.keep))
        check_link_options(self.link, self.repair, self.mtu, self.peer_keepalive, "peer_keepalive")
        object.__setattr__(self, "peer_keepalive", keepalive_for(self.link, self.peer_keepalive))
        if type(self.copies) is not int or not 1 <= self.copies <= MAX_COPIES:
            raise InvalidArgument(
                f"copies must be a whole number from 1 to {MAX_COPIES}, not {self.copies!r}"
            )
        for name in (
            "retention_messages",
            "retention_bytes",
            "retention_age",
            "total_retention_bytes",
            "max_streams",
            "handshake_rate",
        ):
            if not getattr(self, name):
                raise InvalidArgument(f"{name} must be above 0")
        if self.max_filter_length > MAX_FILTER_LENGTH:
            raise InvalidArgument(f"max_filter_length can be at most {MAX_FILTER_LENGTH}")
        if not isinstance(self.history, int) or self.history > MAX_HISTORY:
            raise InvalidArgument(f"history must be a whole number up to {MAX_HISTORY:,}, not {self.history}")
        # The compiled core takes only the declared types, and an application may pass 1e6, infinity or 1.
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                object.__setattr__(self, field.name, ceil(min(value, LARGEST_INTEGER)))
            elif field.type is bool:
                object.__setattr__(self, field.name, bool(value))
