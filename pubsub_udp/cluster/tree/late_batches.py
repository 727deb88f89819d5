"""Remembers when batches arrived here long after they were published, as those of a spool do.

A batch is owed to the subscriptions that stood when its origin took it, but the log has only the time of its
publication. So this gives a time by which it was certainly taken: the arrival of its topic's last late batch,
or this broker's start if an earlier run had one. That can only add older messages for a new subscription.
"""

from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.transport.node import NEVER

LATE: Final = 1.0  # seconds
MAX_TOPICS: Final = 10_000
HAS_HAD_LATE_BATCHES: Final = "has had late batches"  # This is the name of a fact in the store.


def lateness_us(batch: Batch) -> int:
    """Return how long after its last message's publication the batch arrived, or 0 if that was soon."""
    lateness = batch.arrived - batch.born - batch.head.last_delay_us / 1e6
    return int(lateness * 1e6) if lateness > LATE else 0


class LateBatches:
    def __init__(self, log: MessageLog, now: float) -> None:
        self._log = log
        self._is_stored = HAS_HAD_LATE_BATCHES in log.facts
        self._by_topic: dict[str, float] = {}  # the oldest first
        self._other_topics = now if self._is_stored else -NEVER

    def add(self, topic: str, now: float) -> None:
        if not self._is_stored:
            self._is_stored = True
            self._log.set_fact(HAS_HAD_LATE_BATCHES, b"")
        self._by_topic.pop(topic, None)
        self._by_topic[topic] = now
        if len(self._by_topic) > MAX_TOPICS:
            self._other_topics = self._by_topic.pop(next(iter(self._by_topic)))

    def last_arrival(self, topic: str) -> float:
        return self._by_topic.get(topic, self._other_topics)
