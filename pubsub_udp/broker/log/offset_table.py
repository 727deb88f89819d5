"""Gives subscriptions their committed offsets in the open logs, moves and drops them, and attaches readers.

A subscription gets an offset at a log's end just before the first batch that it wants is appended. So no
batch is ever in a log without the offsets that keep it there. An offset is part of its log, and is stored
and replicated with it. While the subscription's client is here, each of its offsets has a `CatchUpReader`.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

from pubsub_udp.broker.background import Work, select
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.open_logs import OpenLog
from pubsub_udp.broker.log.readers import CatchUpReader, CatchUpScheduler
from pubsub_udp.broker.log.registry import RegisteredSubscription
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import DURABLE_BIT
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.wire.copies import CommittedOffset

DROPPED_AT_ONCE: Final = 100  # An ended subscription drops this many offsets at once, and the rest in slices.
DROP_WORK: Final = 10  # Dropping an offset takes as long as so many rows of a table.


class OffsetTable:
    def __init__(self, state: LogState) -> None:
        self.schedulers: dict[Subscription, CatchUpScheduler] = {}
        self.ready: dict[CatchUpScheduler, None] = {}  # These have something to read.
        self._state = state
        self._registry = state.registry

    def assign_for_batch(self, open_log: OpenLog, batch: Batch) -> None:
        """Give an offset to each subscription that wants the batch and has none in this log yet."""
        committed, wanting = open_log.log.committed, dict[RegisteredSubscription, None]()
        if open_log.registry_version != self._registry.version:
            open_log.registry_version = self._registry.version
            groups = self._registry.index.groups_for(open_log.log.topic)
            open_log.filter_groups = tuple(group for group in groups if group.has_filters)
            wanting = {each: None for group in groups for each in group.unfiltered}
        for group in open_log.filter_groups:
            if any(each.key not in committed for each in group.with_filters()):
                for attributes in OpenedBatch(batch).attributes:
                    wanting.update(dict.fromkeys(group.filtered(attributes)))
        if new := [each for each in wanting if each.key not in committed]:
            self.assign(open_log, new)

    def assign(self, open_log: OpenLog, subscriptions: list[RegisteredSubscription]) -> None:
        """Give the subscriptions an offset at the log's end."""
        log = open_log.log
        offsets = [CommittedOffset(each.key, log.end) for each in subscriptions]
        self._state.commits.update(log.topic, log.head, offsets)
        for registered in subscriptions:
            self.add_reader(open_log, registered)

    def move(self, open_log: OpenLog, key: int, offset: int) -> None:
        self._state.commits.update(open_log.log.topic, open_log.log.head, [CommittedOffset(key, offset)])
        self._state.open_logs.touched[open_log.log.topic] = None

    def add_reader(self, open_log: OpenLog, registered: RegisteredSubscription) -> None:
        log, key = open_log.log, registered.key
        if registered.subscription and key not in open_log.readers:
            scheduler = self.schedulers[registered.subscription]
            end = open_log.kept_end if registered.record.durable else log.end
            open_log.readers[key] = CatchUpReader(scheduler, log, log.committed[key], end)
            self._state.open_logs.touched[log.topic] = None

    def on_opened(self, open_log: OpenLog) -> None:
        for key in open_log.log.committed if open_log.is_ready else ():
            registered = self._registry.by_key.get(key)
            if registered and registered.subscription and registered.includes(open_log.log.topic):
                self.add_reader(open_log, registered)
        self._state.topics.idle.consider(open_log.log.topic)

    def start_reads(self) -> None:
        for scheduler in self.ready:
            scheduler.start_reads()
        self.ready.clear()

    def ready_logs(self, topics: Iterable[str]) -> list[OpenLog]:
        return [each for each in map(self._state.open_logs.get, topics) if each and each.is_ready]

    def unregister(self, registered: RegisteredSubscription) -> None:
        """Remove the subscription from the registry, and drop its offsets in all logs."""

        def drop_all() -> Work[None]:
            for topic in self._state.logs.topics_with_offset(registered.key):
                open_log = self._state.open_logs.get(topic)
                if open_log and open_log.is_ready and registered.key in open_log.log.committed:
                    self._drop(open_log, [registered.key])
                yield DROP_WORK

        self._registry.remove(registered)
        work = drop_all()
        if sum(islice(work, DROPPED_AT_ONCE)) == DROPPED_AT_ONCE * DROP_WORK:
            self._state.context.jobs.run((self, registered.key), work)

    def drop_useless(self, open_log: OpenLog, now: float) -> None:
        """Drop the offsets that nobody will come back to, and those that only keep a dropped topic's log."""
        log, by_key = open_log.log, self._registry.by_key

        def is_regained(key: int) -> bool:
            return key in by_key and by_key[key].is_stored and not by_key[key].is_peer

        def is_useless(key: int) -> bool:
            is_finished = not log.head.exists and log.committed[key] == log.end
            return self._is_abandoned(key, now) or (is_finished and is_regained(key))

        if useless := list(filter(is_useless, log.committed)):
            open_log.close_readers(useless, now)
            self._drop(open_log, useless)

    def topics_with_abandoned_offsets(self, now: float) -> Iterator[str | None]:
        """Yield the topics with offsets that nobody will come back to, and None as a pause."""
        for key in select(list(self._state.logs.topics_by_key), lambda key: self._is_abandoned(key, now)):
            yield from [None] if key is None else self._state.logs.topics_with_offset(key)

    def _is_abandoned(self, key: int, now: float) -> bool:
        if registered := self._registry.by_key.get(key):
            return registered.has_expired
        if key & DURABLE_BIT:
            return not self._registry.may_have_lost_records(now)
        return now >= self._state.open_logs.opened_at + self._state.settings.grace

    def _drop(self, open_log: OpenLog, keys: list[int]) -> None:
        open_log.registry_version = -1
        self._state.commits.update(open_log.log.topic, open_log.log.head, dropped=keys)
        self._state.open_logs.touched[open_log.log.topic] = None
