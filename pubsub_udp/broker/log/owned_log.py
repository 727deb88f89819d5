"""A topic whose log this broker writes, and how much of the log has to stay."""

from collections.abc import Container
from typing import Final

from pubsub_udp.broker.log.catch_up import CatchUpReader
from pubsub_udp.broker.log.history import History
from pubsub_udp.broker.log.registry import DURABLE_BIT, RegisteredSubscription
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.matching.index import FilterGroup
from pubsub_udp.wire.copies import CommittedOffset, LogHead

PLACES_PER_SECOND: Final = 100  # that are brought up to date in one log
LONGEST_LAG: Final = 10.0


class OwnedLog:
    __slots__ = (
        "counted_bytes",
        "ended",
        "enrolments_version",
        "filter_groups",
        "has_history",
        "is_writable",
        "kept_end",
        "log",
        "moved_at",
        "opened_end",
        "readers",
    )

    def __init__(self, log: TopicLog, now: float) -> None:
        self.log = log
        self.has_history = False
        self.is_writable = True  # not from a change of the ring until its copies have been compared
        self.moved_at = now
        self.counted_bytes = 0  # the log's size as `Sizes` knows it
        self.kept_end = log.head.start
        self.opened_end = log.end  # what is before it can go even while its copies still wait for room
        self.readers: dict[int, CatchUpReader] = {}  # by key
        self.enrolments_version = -1
        self.filter_groups: tuple[
            FilterGroup[RegisteredSubscription], ...
        ] = ()  # a cache, good for that version
        self.ended: dict[int, None] = {}  # streams that the next amendment forgets

    @property
    def is_open(self) -> bool:
        return self.has_history and self.is_writable

    def are_places_due(self, now: float) -> bool:
        """Return whether to move the places now. A log with many does so less often, to bound the writing."""
        interval = min(len(self.readers) // PLACES_PER_SECOND, LONGEST_LAG)
        return now >= self.moved_at + interval

    def is_needed(self, enrolled: Container[int]) -> bool:
        """Return whether a subscription has still to get a message, or may come back to its place."""
        log = self.log
        return not self.is_open or any(
            key not in enrolled or (self.readers[key].place(at) if key in self.readers else at) < log.end
            for key, at in log.places.items()
        )

    def moved_places(self, now: float) -> list[CommittedOffset]:
        self.moved_at = now
        known = self.log.places
        places = (CommittedOffset(key, reader.place(known[key])) for key, reader in self.readers.items())
        return [place for place in places if place.offset != known[place.key]]

    def forced_start(self, settings: BrokerSettings, max_bytes: int, now: float) -> int:
        """Where the limits of retention put the log's start, whoever still wants what is before."""
        log = self.log
        by_size_and_age = log.extents.start_within(max_bytes, now - settings.retention_age)
        return max(log.head.start, log.end - settings.retention_messages, by_size_and_age)

    def trimmed_head(
        self,
        moved: list[CommittedOffset],
        settings: BrokerSettings,
        history: History,
        depth: int,
        max_bytes: int,
        now: float,
    ) -> LogHead:
        log = self.log
        forced = self.forced_start(settings, max_bytes, now)
        if forced > log.head.start:
            history.trim(log.topic, min(depth, log.end - forced))
        oldest = history.oldest_offset(log.topic)
        history_start = log.end if oldest is None else oldest
        # A subscription that is not durable would have lost from its queue what is further back than this.
        queue_start = log.extents.start_within(2 * settings.queue_bytes, float("-inf"))
        places = (log.places | dict(moved)).items()
        wanted = [offset if key & DURABLE_BIT else max(offset, queue_start) for key, offset in places]
        start = max(forced, min(history_start, max(self.kept_end, self.opened_end), *wanted))
        return log.head._replace(start=start, history_start=max(start, history_start))
