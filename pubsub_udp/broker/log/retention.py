"""Moves the places and the start of each owned log, and packs the topics that are at rest.

A topic is visited when it has been touched, when its oldest messages get too old, and when all logs together
are too large and it is among the largest. The visits go a slice at a time, so that the broker never pauses.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Final

from pubsub_udp.broker.background import Work
from pubsub_udp.broker.log.offsets import SubscriptionOffsets
from pubsub_udp.broker.log.owned_log import OwnedLog
from pubsub_udp.broker.log.registry import DURABLE_BIT
from pubsub_udp.broker.log.sizes import Sizes
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.topic_log import EVICTED_HISTORY, TopicLog
from pubsub_udp.transport import cursors

SWEEP_INTERVAL: Final = 10.0  # for what only time changes
VISIT_WORK: Final = 10  # tidying a topic takes as long as so many rows of a table
MANY_ACTIVE: Final = (
    4000  # topics; beyond that, wildcard subscriptions keep places only where they are behind
)


class Retention:
    def __init__(
        self, state: LogState, offsets: SubscriptionOffsets, close: Callable[[str, float], None]
    ) -> None:
        self._offsets = offsets
        self._close = close
        self.grown: dict[str, None] = {}  # topics that may be over a limit
        self._state = state
        self._sizes = Sizes(state.context.settings)
        self._evicted: OrderedDict[str, float] = OrderedDict()  # logs that stay for their cursors, until when
        self._sweep_at = 0.0
        self._now = 0.0

    def add_inactive(self, log: TopicLog) -> bool:
        """Take over a stored log without a visit if it has nothing to trim, and return whether it did."""
        if log.end - log.head.start > self._state.context.settings.retention_messages or not self._is_trimmed(
            log
        ):
            return False
        self._sizes.update(log, 0)
        self._sizes.has_fallen = True  # the limit may be lower than in the last run
        self._deactivate(log)
        return True

    def forget(self, owned: OwnedLog) -> None:
        self._sizes.remove(owned.log.topic, owned.counted_bytes)
        self.grown.pop(owned.log.topic, None)
        self._evicted.pop(owned.log.topic, None)

    def advance(self, now: float) -> None:
        """Cut at once the logs that have grown past a limit."""
        self._now = now
        while self.grown:
            owned = self._state.owned[self.grown.popitem()[0]]
            owned.counted_bytes = self._sizes.update(owned.log, owned.counted_bytes)
            if (
                owned.forced_start(self._state.context.settings, self._sizes.limit, now)
                > owned.log.head.start
            ):
                self._tidy(owned, now)

    def review(self, now: float) -> None:
        self._now = now
        self._sizes.review()
        settings, lookups = self._state.context.settings, self._state.context.jobs
        if self._sweep not in lookups.running and now >= self._sweep_at:
            self._sweep_at = now + min(SWEEP_INTERVAL, settings.retention_age / 8, settings.grace / 4)
            lookups.run(self._sweep, self._sweep(now))
        if self._tidy_touched not in lookups.running:
            lookups.run(self._tidy_touched, self._tidy_touched())

    def _is_trimmed(self, log: TopicLog) -> bool:
        """Return whether the log has nothing to trim: all is history, or waits for a durable subscription."""
        oldest = self._state.history.oldest_offset(log.topic)
        history_start = log.end if oldest is None else oldest
        if not log.head.exists or history_start != log.head.history_start:
            return False
        start = log.head.start
        return history_start <= start or any(
            key & DURABLE_BIT and at <= start for key, at in log.places.items()
        )

    def _deactivate(self, log: TopicLog) -> None:
        self._state.owned.deactivate(
            log.topic, log.extents.first_born + self._state.context.settings.retention_age
        )

    def _tidy(self, owned: OwnedLog, now: float) -> None:
        log, topic = owned.log, owned.log.topic
        if not owned.is_open:
            self._state.touched[topic] = None
            return
        is_due = owned.are_places_due(now)
        moved = owned.moved_places(now) if is_due else []
        state = self._state
        head = owned.trimmed_head(
            moved,
            state.context.settings,
            state.history,
            state.topics.get(topic).history,
            self._sizes.limit,
            now,
        )
        departed = self._offsets.release_caught_up(
            owned, moved, len(self._state.owned.active) > MANY_ACTIVE, now
        )
        if moved or departed or owned.ended or head != log.head:
            self._state.commits.amend(topic, head, moved, departed, list(owned.ended))
            owned.ended = {}
        owned.counted_bytes = self._sizes.update(log, owned.counted_bytes)
        self._state.topics.idle.consider(topic)
        # A durable subscription touches its topics when it consumes, so a stalled one costs nothing here.
        places = (log.places[key] for key in owned.readers if not key & DURABLE_BIT)
        if not is_due or min(places, default=log.end) < log.end or owned.kept_end < log.end:
            self._state.touched[topic] = None
        elif not (owned.readers if head.exists else log.places):
            self._put_to_rest(owned, now)

    def _put_to_rest(self, owned: OwnedLog, now: float) -> None:
        """Pack a log that nobody reads, or delete it if its topic is gone."""
        log, topic, commits = owned.log, owned.log.topic, self._state.commits
        if not commits.is_kept(topic) or topic in self.grown:
            self._state.touched[topic] = None
        elif log.head.exists:
            self._evicted.pop(topic, None)
            self._deactivate(log)
        elif now < (until := self._cursors_needed_until(log, now)):
            self._state.owned.deactivate(topic, until)
        elif commits.copies.are_all_current(log):
            # Until every copy knew that it was dropped, an older one could have brought it back.
            self._close(topic, now)
            commits.amend(topic, log.head._replace(log=0))

    def _cursors_needed_until(self, log: TopicLog, now: float) -> float:
        """Return how long an evicted topic's log stays. After a crash only its cursors can tell a repeat."""
        topic = log.topic
        if not log.cursors or log.head.history != EVICTED_HISTORY:
            return now
        if topic not in self._evicted:
            self._evicted[topic] = now + cursors.CURSOR_LIFETIME
            if self._state.context.limits.refusal("max_streams", len(self._evicted)):
                oldest = self._state.owned[self._evicted.popitem(last=False)[0]]
                oldest.ended |= dict.fromkeys(() if oldest.log.head.exists else oldest.log.cursors)
        return self._evicted[topic]

    def _sweep(self, now: float) -> Work[None]:
        """Visit the topics that time alone may have changed. Most inactive ones are not among them."""
        abandoned = self._offsets.topics_with_abandoned_places(now)
        for owned in self._visit(
            chain(list(self._state.owned.active), self._state.owned.overdue(now), abandoned)
        ):
            if owned:
                if owned.is_open:
                    self._offsets.sweep(owned, self._now)
                self._tidy(owned, self._now)
            yield VISIT_WORK

    def _tidy_touched(self) -> Work[None]:
        """Tidy the logs that have changed or are too large, and pack the backup copies that were used."""
        touched, self._state.touched = self._state.touched, {}
        for owned in self._visit(chain(touched, self._sizes.oversized() if self._sizes.has_fallen else ())):
            if owned:
                self._tidy(owned, self._now)
            yield VISIT_WORK
        for topic in self._state.logs.by_topic.take_newly_unpacked():
            if topic not in self._state.owned.active:
                self._state.logs.by_topic.pack(topic)
            yield 1

    def _visit(self, topics: Iterable[str | None]) -> Iterator[OwnedLog | None]:
        """Activate each topic when its turn comes. None stands for one that is no longer owned."""
        return (self._state.owned.get(topic) if topic else None for topic in topics)
