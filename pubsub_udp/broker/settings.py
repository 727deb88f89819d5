"""A broker's settings and limits."""

from dataclasses import dataclass

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_name
from pubsub_udp.wire.control import MAX_HISTORY


@dataclass(frozen=True, kw_only=True)
class BrokerSettings:
    name: str = "broker"
    strict_topics: bool = False
    overflow: str = "wait"  # "drop" overrules the subscriptions that ask to be waited for
    history: int = 0  # of a topic that was not created with its own
    grace: float = 120.0
    stall_time: float = 5.0  # after which a subscriber that takes nothing is not waited for
    queue_bytes: int = 64 << 20
    total_queue_bytes: int = 1 << 30
    replay_bytes: int = 32 << 20
    replay_time: float = 30.0
    history_bytes: int = 64 << 20  # for each topic
    total_history_bytes: int = 1 << 30
    max_clients: int = 100_000
    max_topics: int = 1_000_000
    max_subscriptions: int = 100_000  # for each client
    max_advertisements: int = 100_000  # for each client
    max_commands: int = 10_000  # for each client

    def __post_init__(self) -> None:
        check_name(self.name, "broker name")
        if self.overflow not in ("wait", "drop"):
            raise InvalidArgument(f"overflow must be 'wait' or 'drop', not {self.overflow!r}")
        for name, value in vars(self).items():
            if name not in ("name", "strict_topics", "overflow") and not (
                isinstance(value, int | float) and value >= 0
            ):
                raise InvalidArgument(f"{name} must be a number of at least 0, not {value!r}")
        if not isinstance(self.history, int) or self.history > MAX_HISTORY:
            raise InvalidArgument(f"history must be a whole number up to {MAX_HISTORY:,}, not {self.history}")
