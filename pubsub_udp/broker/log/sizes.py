"""Works out to which size the largest logs have to be cut, without going through all logs."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from pubsub_udp.broker.background import select
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.settings import BrokerSettings

SIGNIFICANT_BITS: Final = 7  # The sizes in one bucket agree in so many, so they differ by less than 2%.


class Sizes:
    """Keeps a histogram of the open logs' sizes. Over the total limit, the largest are cut to one size."""

    def __init__(self, settings: BrokerSettings) -> None:
        self.limit = settings.retention_bytes  # for each log
        self.has_fallen = False  # The limit has fallen since the last call of `oversized`.
        self._settings = settings
        self._total = 0
        self._counts: Counter[int] = Counter()
        self._sums: Counter[int] = Counter()
        self._cuttable: dict[str, int] = {}  # sizes; a log with one segment is left out, since that stays

    def update(self, log: TopicLog, counted: int) -> int:
        """Count the log at its present size in place of the one `counted` so far, and return that size."""
        size = log.segments.bytes
        if size != counted:
            if counted:
                self.remove(log.topic, counted)
            self._count(size, 1)
            if len(log.segments.items) > 1:
                self._cuttable[log.topic] = size
        return size

    def remove(self, topic: str, counted: int) -> None:
        self._count(counted, -1)
        self._cuttable.pop(topic, None)

    def review(self) -> None:
        before, self.limit = self.limit, self._settings.retention_bytes
        if self._total > self._settings.total_retention_bytes:
            self.limit = min(self.limit, self._even_share())
        self.has_fallen |= self.limit < before

    def oversized(self) -> Iterator[str | None]:
        """Return the logs that are over the limit, with None where the caller may pause."""
        self.has_fallen = False
        return select(list(self._cuttable), lambda topic: self._cuttable.get(topic, 0) > self.limit)

    def _even_share(self) -> int:
        """Return what the logs that are too small to be cut leave for each of the others."""
        left, larger = self._settings.total_retention_bytes, self._counts.total()
        for bucket, count in sorted(self._counts.items()):
            if self._sums[bucket] * larger > left * count:
                break
            left -= self._sums[bucket]
            larger -= count
        return left // larger

    def _count(self, size: int, sign: int) -> None:
        if size:
            shift = max(0, size.bit_length() - SIGNIFICANT_BITS)
            bucket = size >> shift << shift
            self._total += sign * size
            self._counts[bucket] += sign
            self._sums[bucket] += sign * size
            if not self._counts[bucket]:
                del self._counts[bucket], self._sums[bucket]
