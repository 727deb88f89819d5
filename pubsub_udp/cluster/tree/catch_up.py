"""Works out what this broker owes to a broker that comes into reach: each message it missed, or a gap.

A broker that was cut off is *absent* until it is up to date again, or is given up. It is owed every batch
that was confirmed without it. The far side of a cut may notice it first, and take subscriptions that this
broker does not hear of, so the debt starts a few seconds before the cut is noticed here. One queue holds
those batches, in the order of their confirmation, and what does not fit is counted for each stream.
The replay buffer cannot serve for this: it drops batches in the order of their arrival, so a busy topic would
push out the very batches that wait for a dead link, before they are confirmed.

Any other broker is a *newcomer*. It is owed all that was published here since it was last up to date, or else
since it started. The replay buffer has the newest of that. For the rest it gets a gap on each topic, with the
time of the last batch that is gone, so that only subscriptions older than that are told.

A broker that gets its backlog from the store (`backlogs.py`) is owed only the `$` topics, which no log has.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import MAX_NAMED_GAPS
from pubsub_udp.broker.log.replay import ReplayBuffer
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.local_delivery import BROKERS_TOPICS, EVERY_TOPIC, UNKNOWN_GAP
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import MAX_INDEX
from pubsub_udp.wire.control import GapNotice, GapReason
from pubsub_udp.wire.envelope import RECENT, UNNOTICED

MAX_ABSENT: Final = 1000


class Gap(NamedTuple):
    notice: GapNotice
    born: float
    nice: int = 0
    brokers: Sequence[int] = ()  # the brokers that it is for


ReplayItem = tuple[str, Batch | Gap, int]  # with its topic, and the flags for its envelope


class NumberedBatch(NamedTuple):
    serial: int  # its number in the outbox
    topic: str
    batch: Batch


@dataclass
class _Absence:
    name: str
    serial: int  # the serial of the first batch that the broker may lack
    overflowed_at: float | None  # the arrival of a batch that was dropped before the cut was noticed
    is_back: bool = False  # It has returned, and is being brought up to date.


class CatchUp:
    def __init__(self, settings: BrokerSettings, buffer: ReplayBuffer, incarnations: Incarnations) -> None:
        self.absent: dict[int, _Absence] = {}
        self.in_log: set[int] = set()  # These brokers in reach get their backlog from the store.
        self._settings = settings
        self._buffer = buffer
        self._incarnations = incarnations
        self._newcomers: dict[int, None] = {}
        self._up_to_date_at: dict[int, float] = {}  # when each broker that has left was last up to date
        self._confirmed: deque[NumberedBatch] = deque()
        self._bytes = 0
        self._max_bytes = min(settings.replay_bytes, settings.queue_bytes)
        self._owed_from = NEVER  # the lowest serial that an absent broker may lack
        self._overflowed_at = -NEVER
        self._losses: dict[tuple[str, int], tuple[Gap, int]] = {}  # by topic and stream, with the last serial

    @property
    def awaited(self) -> list[str]:
        return [each.name for each in self.absent.values() if not each.is_back]

    @property
    def kept_bytes(self) -> int:
        return self._bytes if self.absent else 0

    def owed_in(self, tree: Tree) -> list[int]:
        return [broker for broker in (*self.absent, *self._newcomers) if broker in tree.brokers]

    def owes(self, broker: int) -> bool:
        return broker in self.absent or broker in self._newcomers

    def on_confirmed(self, confirmed: NumberedBatch) -> None:
        self._confirmed.append(confirmed)
        self._bytes += confirmed.batch.weight
        self._drop_excess()

    def on_epoch(self, before: Tree, tree: Tree, serial: int, confirmed_to: float, now: float) -> None:
        """Note who has left and come. The first unconfirmed batch is `serial`, from `confirmed_to`."""
        left = [state for broker, state in before.brokers.items() if broker not in tree.brokers]
        if cut_off := {state.broker: state.name for state in left if not state.leaving}:
            self._add_absent(cut_off, serial, now)
        for state in left:
            if state.broker not in self._newcomers:
                self._up_to_date_at.setdefault(
                    state.broker, confirmed_to - self._incarnations.detection_time()
                )
        while len(self._up_to_date_at) > MAX_ABSENT:
            del self._up_to_date_at[next(iter(self._up_to_date_at))]
        for broker in tree.brokers:
            if broker not in before.brokers and broker not in self.absent:
                self._newcomers[broker] = None

    def kept_for(self, tree: Tree) -> list[tuple[str, Batch, int]]:
        """Return the batches that were kept for the absent brokers that are in reach again."""
        serials = {broker: each.serial for broker, each in self.absent.items() if broker in tree.brokers}
        for_all = min(serials.values(), default=NEVER)
        start = min(
            (serial for broker, serial in serials.items() if broker not in self.in_log), default=NEVER
        )
        return [
            (topic, batch, 0)
            for serial, topic, batch in self._confirmed
            if serial >= (for_all if topic[0] == "$" else start)
        ]

    def replay(self, tree: Tree, unconfirmed: Iterable[Batch]) -> list[ReplayItem]:
        """Return what the brokers in reach are owed, in order. The caller sends `unconfirmed` after that."""
        returned = {broker: each for broker, each in self.absent.items() if broker in tree.brokers}
        for absence in returned.values():
            absence.is_back = True
        gaps, kept = self._gaps_for_returned(returned), self.kept_for(tree)
        newcomers = {broker: self._owed_since(broker) for broker in self._newcomers if broker in tree.brokers}
        if not newcomers:
            return [*gaps, *kept]
        following = {batch.head for _, batch, _ in kept} | {batch.head for batch in unconfirmed}
        recent = [each for each in self._batches_for_newcomers(newcomers) if each[1].head not in following]
        return [*self._gaps_for_newcomers(newcomers), *gaps, *recent, *kept]

    def on_replayed(self, brokers: Sequence[int], now: float) -> None:
        for broker in brokers:
            self._up_to_date_at.pop(broker, None)
        self.forget(brokers, now)

    def forget(self, brokers: Sequence[int], now: float) -> None:
        """Keep nothing more for these brokers. One that returns after all is a newcomer."""
        for broker in brokers:
            self.absent.pop(broker, None)
            self._newcomers.pop(broker, None)
        self._on_absent_changed(now)

    def expire(self, now: float) -> None:
        """Drop the batches that no broker lacks, even if a cut has not been noticed yet."""
        horizon, queue = now - self._incarnations.detection_time(), self._confirmed
        while queue and queue[0].serial < self._owed_from and queue[0].batch.arrived < horizon:
            self._bytes -= queue.popleft().batch.weight
        assert queue or not self._bytes, "nothing is kept, but bytes are counted"

    def _add_absent(self, names: dict[int, str], serial: int, now: float) -> None:
        horizon = now - self._incarnations.detection_time()
        self._confirmed = deque(sorted(self._confirmed, key=lambda each: each.serial))
        unnoticed = (each.serial for each in self._confirmed if each.batch.arrived >= horizon)
        serial = min(serial, next(unnoticed, serial))
        overflowed_at = self._overflowed_at if self._overflowed_at >= horizon else None
        for broker, name in names.items():
            self.absent.setdefault(broker, _Absence(name, serial, overflowed_at)).is_back = False
        while len(self.absent) > MAX_ABSENT:
            del self.absent[next(iter(self.absent))]
        self._on_absent_changed(now)

    def _on_absent_changed(self, now: float) -> None:
        limit = self._settings.queue_bytes
        self._max_bytes = limit if self.absent else min(limit, self._settings.replay_bytes)
        self._owed_from = min((each.serial for each in self.absent.values()), default=NEVER)
        self._losses = {key: loss for key, loss in self._losses.items() if loss[1] >= self._owed_from}
        self.expire(now)
        self._drop_excess()

    def _drop_excess(self) -> None:
        while self._bytes > self._max_bytes:
            serial, topic, batch = self._confirmed.popleft()
            self._bytes -= batch.weight
            # A broker whose cut is not noticed yet may lack it too, whether or not another one is absent.
            self._overflowed_at = max(self._overflowed_at, batch.arrived)
            if serial >= self._owed_from:
                self._count_lost(serial, topic, batch)

    def _count_lost(self, serial: int, topic: str, batch: Batch) -> None:
        head, key = batch.head, (topic, batch.head.stream)
        if key in self._losses:
            gap, _ = self._losses[key]
        elif len(self._losses) < MAX_NAMED_GAPS:
            notice = GapNotice(GapReason.CUT_OFF, head.stream, head.first, head.last, 0, head.publisher)
            gap = Gap(notice, batch.born, batch.nice)
        else:
            self._losses[EVERY_TOPIC, 0] = Gap(UNKNOWN_GAP, batch.born), serial
            return
        # Between brokers, a gap's `offset` carries how long the loss lasted, and 0 means unknown.
        span_us = max(1, int((batch.arrived - gap.born) * 1e6))
        # The batch may bear the count of what a spool has dropped, which would be lost with it.
        missed = min(gap.notice.missed + head.messages + head.handling.dropped_count, MAX_INDEX)
        notice = gap.notice._replace(last=head.last, missed=missed, offset=span_us)
        self._losses[key] = gap._replace(notice=notice), serial

    def _gaps_for_returned(self, returned: dict[int, _Absence]) -> Iterator[ReplayItem]:
        for broker, absence in returned.items():
            if absence.overflowed_at is not None:
                topic = BROKERS_TOPICS if broker in self.in_log else EVERY_TOPIC
                yield topic, Gap(UNKNOWN_GAP, absence.overflowed_at, 0, [broker]), RECENT | UNNOTICED
        for (topic, _), (gap, serial) in self._losses.items():
            owed = [broker for broker, absence in returned.items() if absence.serial <= serial]
            is_unlogged = topic[0] == "$" and topic != EVERY_TOPIC
            if brokers := [broker for broker in owed if is_unlogged or broker not in self.in_log]:
                yield topic, gap._replace(brokers=brokers), 0
            if topic == EVERY_TOPIC and (brokers := [broker for broker in owed if broker in self.in_log]):
                yield BROKERS_TOPICS, gap._replace(brokers=brokers), 0

    def _owed_since(self, newcomer: int) -> float:
        return self._up_to_date_at.get(newcomer, self._incarnations.started_at(newcomer))

    def _gaps_for_newcomers(self, owed_since: dict[int, float]) -> Iterator[ReplayItem]:
        for topic, time in self._buffer.last_dropped():
            owed = (broker for broker, since in owed_since.items() if since <= time)
            if brokers := [broker for broker in owed if broker not in self.in_log]:
                yield topic or EVERY_TOPIC, Gap(UNKNOWN_GAP, time, 0, brokers), RECENT

    def _batches_for_newcomers(self, owed_since: dict[int, float]) -> Iterator[tuple[str, Batch, int]]:
        """Go back to when a predecessor left, since its subscribers may have resumed at the newcomer."""
        incarnations = self._incarnations
        starts = {
            broker: min(since, incarnations.predecessor_left_at(broker) - incarnations.detection_time())
            for broker, since in owed_since.items()
        }
        for_all = min(starts.values())
        start = min((time for broker, time in starts.items() if broker not in self.in_log), default=NEVER)
        for topic in self._buffer.topics:
            for batch in self._buffer.since(topic, for_all if topic[0] == "$" else start):
                if batch.head.handling.recipient is None:
                    yield topic, batch, RECENT
