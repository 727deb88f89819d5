"""Trims the logs that this broker writes, and packs those that are at rest.

A log starts at the oldest message that its history, a committed offset or `keep` still needs. The limits of
count, size and age overrule that, and a reader then reports what it has lost as a gap. Short of a limit, a
message that is not yet kept is never trimmed.

A topic is visited when it has been touched, when its oldest messages get too old, and when all logs together
are too large and it is among the largest. The visits go a slice at a time, so that the broker never pauses.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from typing import Final

from pubsub_udp.broker.background import Work
from pubsub_udp.broker.log.offset_table import OffsetTable
from pubsub_udp.broker.log.open_logs import OpenLog
from pubsub_udp.broker.log.sizes import Sizes
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import DURABLE_BIT
from pubsub_udp.broker.log.topic_log import EVICTED_HISTORY, TopicLog
from pubsub_udp.transport import cursors
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import LONGEST_BATCH
from pubsub_udp.wire.copies import CommittedOffset, LogHead

SWEEP_INTERVAL: Final = 10.0  # A sweep applies the limits that only time can exceed.
VISIT_WORK: Final = 10  # A visit takes as long as so many rows of a table.
MANY_ACTIVE: Final = 4000  # Beyond so many topics, wildcards keep offsets only where they are behind.
OFFSETS_PER_SECOND: Final = 100  # A log with more readers saves their offsets less often, to bound writing.
LONGEST_SAVE_INTERVAL: Final = 10.0


class Retention:
    def __init__(self, state: LogState, table: OffsetTable, has_store: bool) -> None:
        # A sender that has a disk of its own may send a batch again after days.
        self._cursor_lifetime = state.settings.retention_age if has_store else 0.0
        self._state = state
        self._settings = state.settings
        self._open_logs = state.open_logs
        self._table = table
        self._sizes = Sizes(state.settings)
        self._evicted: OrderedDict[str, float] = OrderedDict()  # when each log kept for its cursors may go
        self._sweep_at = 0.0

    def add_inactive(self, log: TopicLog) -> bool:
        """Take over a stored log without a visit if it has nothing to trim, and return whether it did."""
        head, history_start = log.head, self._state.history.oldest_offset(log.topic, log.end)
        is_awaited = (key & DURABLE_BIT and offset <= head.start for key, offset in log.committed.items())
        is_wanted = history_start <= head.start or self._settings.keep > 0 or any(is_awaited)
        is_trimmed = history_start == head.history_start and is_wanted
        if not head.exists or not is_trimmed or log.end - head.start > self._settings.retention_messages:
            return False
        self._sizes.update(log, 0)
        self._sizes.has_fallen = True  # The limit may be lower than in the last run.
        self._deactivate(log)
        return True

    def close(self, topic: str, now: float) -> None:
        """Remove a topic that is deleted or has moved from everything but the table of logs."""
        open_log = self._open_logs.peek(topic)
        self._open_logs.remove(topic)
        self._sizes.remove(topic, open_log.counted_bytes)
        self._evicted.pop(topic, None)
        self._state.history.damaged.pop(topic, None)
        open_log.close_readers(list(open_log.readers), now)
        self._state.topics.forget(topic)
        self._state.history.trim(topic, 0)

    def trim_grown(self, now: float) -> None:
        """Trim at once the logs that have grown past a limit."""
        while self._open_logs.grown:
            open_log = self._open_logs.active[self._open_logs.grown.popitem()[0]]
            open_log.counted_bytes = self._sizes.update(open_log.log, open_log.counted_bytes)
            if self._start_within_limits(open_log.log, now) > open_log.log.head.start:
                self._visit(open_log, now)

    def review(self, now: float) -> None:
        self._sizes.review()
        settings, jobs = self._settings, self._state.context.jobs
        if self._sweep not in jobs.running and now >= self._sweep_at:
            self._sweep_at = now + min(SWEEP_INTERVAL, settings.retention_age / 8, settings.grace / 4)
            jobs.run(self._sweep, self._sweep(now))
        if self._visit_touched not in jobs.running:
            jobs.run(self._visit_touched, self._visit_touched())

    def _sweep(self, now: float) -> Work[None]:
        """Visit the topics that time alone may have changed. Most inactive ones are not among them."""
        abandoned = self._table.topics_with_abandoned_offsets(now)
        for topic in chain(list(self._open_logs.active), self._open_logs.overdue(now), abandoned):
            if topic and (open_log := self._open_logs.get(topic)):
                if open_log.is_ready:
                    self._table.drop_useless(open_log, self._state.now)
                self._visit(open_log, self._state.now)
            yield VISIT_WORK

    def _visit_touched(self) -> Work[None]:
        """Visit the logs that have changed or are too large, and pack the replicas that were used."""
        touched, self._open_logs.touched = self._open_logs.touched, {}
        for topic in chain(touched, self._sizes.oversized() if self._sizes.has_fallen else ()):
            if topic and (open_log := self._open_logs.get(topic)):
                self._visit(open_log, self._state.now)
            yield VISIT_WORK
        logs = self._state.logs.by_topic
        unpacked, logs.newly_unpacked = logs.newly_unpacked, []
        for topic in unpacked:
            if topic not in self._open_logs.active:
                logs.pack(topic)
            yield 1

    def _visit(self, open_log: OpenLog, now: float) -> None:
        """Save how far the readers have come, trim the log, and put it to rest if nobody reads it."""
        log, topic, readers = open_log.log, open_log.log.topic, open_log.readers
        if not open_log.is_ready:
            self._open_logs.touched[topic] = None
            return
        interval = min(len(readers) // OFFSETS_PER_SECOND, LONGEST_SAVE_INTERVAL)
        offsets = dict(log.committed)
        if is_due := now >= open_log.offsets_saved_at + interval:
            open_log.offsets_saved_at = now
            offsets |= {key: reader.reached(offsets[key]) for key, reader in readers.items()}
        moved = [CommittedOffset(key, offsets[key]) for key in readers if offsets[key] != log.committed[key]]
        head = self._trimmed_head(open_log, offsets, now)
        dropped = self._release(open_log, (key for key, offset in offsets.items() if offset == log.end), now)
        if moved or dropped or open_log.ended_streams or head != log.head:
            self._state.commits.update(topic, head, moved, dropped, list(open_log.ended_streams))
            open_log.ended_streams = {}
        open_log.counted_bytes = self._sizes.update(log, open_log.counted_bytes)
        self._state.topics.idle.consider(topic)
        # A durable subscription touches its topics when it commits, so a stalled one costs nothing here.
        is_behind = any(log.committed[key] < log.end for key in readers if not key & DURABLE_BIT)
        if not is_due or is_behind or open_log.kept_end < log.end:
            self._open_logs.touched[topic] = None
        elif not (readers if head.exists else log.committed):
            self._put_to_rest(log, now)

    def _start_within_limits(self, log: TopicLog, now: float) -> int:
        """Return the oldest offset within the limits of count, size and age."""
        by_size_and_age = log.segments.start_within(self._sizes.limit, now - self._settings.retention_age)
        return max(log.head.start, log.end - self._settings.retention_messages, by_size_and_age)

    def _trimmed_head(self, open_log: OpenLog, offsets: dict[int, int], now: float) -> LogHead:
        log, history = open_log.log, self._state.history
        forced = self._start_within_limits(log, now)
        if forced > log.head.start:
            history.trim(log.topic, min(self._state.topics.get(log.topic).history, log.end - forced))
        history_start = history.oldest_offset(log.topic, log.end)
        # A subscription that is not durable would have lost from its queue what is further back than this.
        queue_start = log.segments.start_within(2 * self._settings.queue_bytes, -NEVER)
        keeping = (each for each in offsets.items() if self._state.registry.keeps(each[0], log.topic, now))
        wanted = [at if key & DURABLE_BIT else max(at, queue_start) for key, at in keeping]
        if self._settings.keep:
            born_after = now - self._settings.keep
            if born_after < self._state.loaded_at:  # A loaded segment may hold messages newer than its time.
                born_after -= LONGEST_BATCH
            wanted.append(log.segments.start_within(NEVER, born_after))
        start = max(forced, min(history_start, max(open_log.kept_end, open_log.opened_end), *wanted))
        return log.head._replace(start=start, history_start=max(start, history_start))

    def _release(self, open_log: OpenLog, caught_up: Iterable[int], now: float) -> list[int]:
        """Return the keys whose offsets can go until their next batch, and close their readers."""
        by_key, has_many = self._state.registry.by_key, len(self._open_logs.active) > MANY_ACTIVE
        known = (by_key[key] for key in caught_up if key in by_key and not by_key[key].is_peer)
        keys = [each.key for each in known if (each.is_stored if has_many else each.offset_filter)]
        if keys and has_many:
            open_log.registry_version = -1
        open_log.close_readers(keys, now)
        return keys

    def _put_to_rest(self, log: TopicLog, now: float) -> None:
        """Pack a log that nobody reads, or delete it if its topic is gone."""
        topic, commits = log.topic, self._state.commits
        if not commits.is_kept(topic) or topic in self._open_logs.grown:
            self._open_logs.touched[topic] = None
        elif log.head.exists:
            self._evicted.pop(topic, None)
            self._deactivate(log)
        elif now < (until := self._cursors_needed_until(log, now)):
            self._open_logs.deactivate(topic, until)
        elif not commits.replicator or commits.replicator.are_all_current(log):
            # Until every replica knew that it was dropped, an older one could have brought it back.
            self.close(topic, now)
            commits.update(topic, log.head._replace(log=0))

    def _deactivate(self, log: TopicLog) -> None:
        oldest = log.segments.items[0].born if log.segments.items else NEVER
        keep = self._settings.keep
        kept_until = max(oldest, min(oldest + LONGEST_BATCH, self._state.loaded_at)) + keep
        too_old_at = oldest + self._settings.retention_age
        is_kept_for_its_age = keep and kept_until > self._state.now
        self._open_logs.deactivate(
            log.topic, min(kept_until, too_old_at) if is_kept_for_its_age else too_old_at
        )

    def _cursors_needed_until(self, log: TopicLog, now: float) -> float:
        """Return how long an evicted topic's log stays. After a crash only its cursors can show a repeat."""
        if not log.cursors or log.head.history != EVICTED_HISTORY:
            return now
        if log.topic not in self._evicted:
            self._evicted[log.topic] = now + max(cursors.CURSOR_LIFETIME, self._cursor_lifetime)
            if self._state.context.limits.refusal("max_streams", len(self._evicted)):
                oldest = self._open_logs.get(self._evicted.popitem(last=False)[0])
                if oldest and not oldest.log.head.exists:
                    oldest.ended_streams |= dict.fromkeys(oldest.log.cursors)
        return self._evicted[log.topic]
