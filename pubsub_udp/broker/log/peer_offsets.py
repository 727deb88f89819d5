"""Keeps messages in the logs for the other brokers of a routed network, as for durable subscriptions.

A peer has a record in the registry, and a committed offset in each log of which it may lack something. The
record is in no index, so the log gives it no offsets by itself: `cluster/tree/backlogs.py` does that.
"""

from collections.abc import Iterable, Iterator, Sequence

from pubsub_udp.broker.log.offset_table import OffsetTable
from pubsub_udp.broker.log.registry import RegisteredSubscription
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.wire.copies import CommittedOffset, SubscriptionRecord


class PeerOffsets:
    def __init__(self, state: LogState, table: OffsetTable) -> None:
        self._state = state
        self._table = table
        self._registry = state.registry

    def records(self) -> list[RegisteredSubscription]:
        return [each for each in self._registry.by_key.values() if each.is_peer]

    def save(self, key: int, name: str, patterns: Sequence[str], left_at: float, gap: int) -> None:
        """Write a peer's record. Beyond the grace period, its offsets keep only the topics of `patterns`."""
        self._state.context.jobs.finish((self._table, key), self._state.now)
        self._registry.add(SubscriptionRecord(key, "", name, patterns, "", 0, gap=gap), left_at)

    def remove(self, key: int) -> None:
        self._table.unregister(self._registry.by_key[key])

    def topics(self, key: int) -> list[str]:
        return self._state.logs.topics_with_offset(key)

    def log(self, topic: str) -> TopicLog:
        """Return the log of a topic in which some peer has an offset, for reading only."""
        return self._state.logs.by_topic.peek(topic)

    def lower(self, topic: str, keys: Iterable[int], offset: int) -> None:
        """Give this offset to each of the peers that has none in the log, or a later one."""
        committed = self.log(topic).committed
        self._update(
            topic, [CommittedOffset(key, offset) for key in keys if committed.get(key, offset + 1) > offset]
        )

    def move(self, topic: str, key: int, offset: int) -> None:
        self._update(topic, [CommittedOffset(key, offset)])

    def drop(self, topic: str, key: int) -> None:
        self._update(topic, dropped=[key])

    def waiting(self, key: int) -> Iterator[tuple[int, int]]:
        """Yield the messages and the bytes that each log has after the peer's offset."""
        for topic in self.topics(key):
            if topic in self._state.open_logs and key in (log := self.log(topic)).committed:
                start = max(log.committed[key], log.head.start)
                yield log.end - start, sum(each.size for each in log.segments.items if each.end > start)

    def _update(
        self, topic: str, offsets: Sequence[CommittedOffset] = (), dropped: Sequence[int] = ()
    ) -> None:
        if (offsets or dropped) and (open_log := self._state.open_logs.get(topic)):
            self._state.commits.update(topic, open_log.log.head, offsets, dropped)
            self._state.open_logs.touched[topic] = None
