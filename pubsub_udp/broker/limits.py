"""Counts how often each of a broker's limits is met, and words the refusal."""

from collections import Counter
from typing import Final

from pubsub_udp.broker.receipt import Answer
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.wire.control import Code

LIMITS: Final = {
    "max_clients": "the broker takes {:,} clients",
    "max_peers": "the broker takes {:,} links to other brokers",
    "max_topics": "the broker keeps {:,} topics",
    "max_client_topics": "a client may create, and publish on, {:,} topics",
    "max_subscriptions": "a client may subscribe to {:,} patterns",
    "max_advertisements": "a client may advertise {:,} topics",
    "max_commands": "a client may serve {:,} commands",
    "max_filter_length": "a filter may have {:,} characters",
    "max_durable": "the broker keeps {:,} durable subscriptions",
    "max_streams": "the broker remembers {:,} streams",
    "handshake_rate": "the broker takes {:,} handshakes a second",
    "total_reassembly_bytes": "the broker reassembles {:,} bytes at a time",
    "queue_bytes": "a subscription's queue holds {:,} bytes",
    "total_queue_bytes": "all queues together hold {:,} bytes",
    "total_retained_bytes": "all retained messages together hold {:,} bytes",
}


class Limits:
    def __init__(self, settings: BrokerSettings) -> None:
        self.met: Counter[str] = Counter()
        self._settings = settings

    def refusal(self, setting: str, amount: float) -> Answer | None:
        """Return a refusal if the amount is over that setting's limit, and count that."""
        limit = getattr(self._settings, setting)
        if amount <= limit:
            return None
        self.met[setting] += 1
        return Code.LIMIT, f"{LIMITS[setting].format(limit)}; its setting is {setting}"

    def table(self, counted_elsewhere: dict[str, int]) -> dict[str, dict[str, float]]:
        met = self.met + Counter(counted_elsewhere)
        return {
            setting: {"limit": getattr(self._settings, setting), "met": met[setting]}
            for setting in (*LIMITS, *counted_elsewhere)
        }


class Quota:
    """Counts the existing topics that one client has created. They may outlive its session."""

    __slots__ = ("topics",)

    def __init__(self) -> None:
        self.topics = 0
