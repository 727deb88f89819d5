"""What this broker's publishers have sent, until every broker that wants it has it.

Only the origin sends anything again: after a change of the tree, all that is unconfirmed, in order. So each
broker gets a stream without holes from a point that it has passed, and needs only to skip the repeats.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.network.absences import Absences, Loss
from pubsub_udp.broker.network.arrivals import UNKNOWN_GAP
from pubsub_udp.broker.network.forwarding import Forwarding
from pubsub_udp.broker.network.lately import Parcel
from pubsub_udp.broker.network.newcomers import Recent
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.routing.router import Router
from pubsub_udp.routing.topology import Tree
from pubsub_udp.wire.envelope import RECENT, REPLAYED, Envelope, mark_brokers
from pubsub_udp.wire.peering import Supply

LINGER: Final = 2.0  # how long a topic stays advertised for a publisher that has no session
SENT_PER_TURN: Final = 500  # of a backlog; all at once could take longer than a link may be silent


class _Entry:
    __slots__ = ("attempt", "cargo", "marks", "receipt", "serial", "stage")

    def __init__(
        self,
        cargo: Parcel | Loss | None,
        serial: int,
        receipt: Receipt | None,
        stage: int = 0,
        marks: bytes = b"",
    ) -> None:
        self.cargo = cargo  # None only waits for those before it
        self.serial = serial
        self.receipt = receipt
        self.stage = stage
        self.marks = marks
        self.attempt: Receipt | None = None
        if receipt:
            receipt.hold()

    @property
    def is_replay(self) -> bool:
        return bool(self.stage & REPLAYED)


class _Queue:
    """One topic's entries. They leave, and are confirmed, in order."""

    __slots__ = ("under_way", "waiting")

    def __init__(self) -> None:
        self.waiting: deque[_Entry] = deque()
        self.under_way: deque[_Entry] = deque()


class Outbox:
    def __init__(self, router: Router, forwarding: Forwarding, settings: BrokerSettings) -> None:
        self.absences = Absences(settings, self._hold_supplies, self._release_supplies)
        self.bytes = 0
        self._router = router
        self._forwarding = forwarding
        self._queues: dict[str, _Queue] = {}
        self._serial = 0
        self._gates: dict[str, deque[int]] = {}  # by topic: serials from which on an advertisement is awaited
        self._lingering: dict[Supply, float] = {}
        self._is_paused = False
        self._backlogs: OrderedDict[str, None] = OrderedDict()  # topics that `advance` sends, in turns
        self._recent: Recent | None = None
        self._recent_supplies: Sequence[Supply] = ()

    @property
    def has_work(self) -> bool:
        return bool(self._backlogs)

    @property
    def is_empty(self) -> bool:
        return not self._queues

    def advertise(self, supply: Supply) -> None:
        """Later messages of its topic wait until the subscriptions have come."""
        if self._router.hold(supply) and self._router.hops:
            self._gates.setdefault(supply.topic, deque()).append(self._serial)
            self._router.when_settled(partial(self._open_gate, supply.topic))

    def linger(self, supply: Supply, now: float) -> None:
        if supply not in self._lingering:
            self.advertise(supply)
        self._lingering[supply] = now

    def put(
        self, topic: str, batch: Batch, supplies: Sequence[Supply], receipt: Receipt | None, now: float
    ) -> None:
        for supply in supplies:
            self.advertise(supply)
        self.bytes += batch.weight
        self._enqueue(topic, _Entry(Parcel(topic, batch, self._serial, supplies), self._serial, receipt), now)

    def wait_for_earlier(self, topic: str, receipt: Receipt, now: float) -> None:
        if topic in self._queues:
            self._enqueue(topic, _Entry(None, self._serial, receipt), now)

    def offer_recent(self, recent: Recent | None, supplies: Sequence[Supply] = ()) -> None:
        """It is sent first on each new tree, until all of it is confirmed with its brokers there."""
        for supply in supplies:
            self._router.hold(supply)
        for supply in self._recent_supplies:
            self._router.release(supply)
        self._recent, self._recent_supplies = recent, supplies

    def on_epoch(self, before: Tree, now: float) -> None:
        self._is_paused = True
        self._backlogs.clear()
        for queue in self._queues.values():
            entries = [entry for entry in (*queue.under_way, *queue.waiting) if not entry.is_replay]
            queue.under_way, queue.waiting = deque(), deque(entries)
        waiting = [queue.waiting[0].serial for queue in self._queues.values() if queue.waiting]
        present = self._router.tree.brokers
        if cut_off := {
            broker: state.name
            for broker, state in before.brokers.items()
            if broker not in present and not state.leaving
        }:
            self.absences.on_left(cut_off, min(waiting, default=self._serial), now)
        self._router.when_settled(partial(self._resume, self._router.tree))

    def advance(self, now: float) -> None:
        self._router.follow_news(now)
        allowed = SENT_PER_TURN
        while self._backlogs and allowed > 0:
            topic, _ = self._backlogs.popitem(last=False)
            allowed -= max(1, self._send_waiting(topic, now, allowed))

    def review(self, now: float) -> None:
        self.absences.lately.expire(now)
        for supply in [each for each, used_at in self._lingering.items() if now - used_at > LINGER]:
            del self._lingering[supply]
            self._router.release(supply)
        if self._recent and not any(map(self._is_in_reach_or_awaited, self._recent.brokers)):
            self.offer_recent(None)

    def _is_in_reach_or_awaited(self, broker: int) -> bool:
        return broker in self._router.tree.brokers or self.absences.awaits(broker)

    def _resume(self, tree: Tree, now: float) -> None:
        if tree is not self._router.tree:
            return
        self._is_paused = False
        recent = (
            self._recent
            if self._recent and not tree.brokers.keys().isdisjoint(self._recent.brokers)
            else None
        )
        if (returned := self.absences.returned(tree.brokers.__contains__)) or recent:
            self._replay(returned, recent, now)
        self._backlogs = OrderedDict.fromkeys(self._queues)

    def _replay(self, brokers: list[int], recent: Recent | None, now: float) -> None:
        """If the tree changes before all is confirmed, it starts again."""
        done, parcels = (
            Receipt(partial(self._end_replay, brokers, recent)),
            self.absences.parcels_for(brokers),
        )
        losses = self.absences.losses_of(brokers)
        entries = [_Entry(loss, -1, done, REPLAYED, mark_brokers(concerned)) for loss, concerned in losses]
        if recent:
            entries += self._recent_entries(recent, parcels, done)
        entries += [_Entry(parcel, -1, done, REPLAYED) for parcel in parcels]
        for entry in reversed(entries):
            topic = entry.cargo.topic if entry.cargo else ""
            (self._queues.get(topic) or self._queues.setdefault(topic, _Queue())).waiting.appendleft(entry)
        done.release(now)

    def _recent_entries(self, recent: Recent, kept: list[Parcel], done: Receipt) -> Iterator[_Entry]:
        """Without those that follow anyway."""
        waiting = (entry.cargo for queue in self._queues.values() for entry in queue.waiting)
        following = {id(each.batch) for each in (*kept, *waiting) if isinstance(each, Parcel)}
        marks = mark_brokers(recent.brokers)
        for topic in recent.incomplete:
            yield _Entry(
                Loss(topic, UNKNOWN_GAP, 0, recent.kept_since, -1), -1, done, REPLAYED | RECENT, marks
            )
        for topic, batch in recent.batches:
            if id(batch) not in following:
                yield _Entry(Parcel(topic, batch, -1, ()), -1, done, REPLAYED | RECENT)

    def _end_replay(self, brokers: list[int], recent: Recent | None, now: float) -> None:
        self.absences.forget(brokers)
        if recent and recent is self._recent:
            rest = [each for each in recent.brokers if each not in self._router.tree.brokers]
            self._recent = recent._replace(brokers=rest)
            if not rest:
                self.offer_recent(None)

    def _enqueue(self, topic: str, entry: _Entry, now: float) -> None:
        self._serial += 1
        (self._queues.get(topic) or self._queues.setdefault(topic, _Queue())).waiting.append(entry)
        self._send_waiting(topic, now)

    def _open_gate(self, topic: str, now: float) -> None:
        self._gates[topic].popleft()
        if not self._gates[topic]:
            del self._gates[topic]
        self._send_waiting(topic, now)

    def _send_waiting(self, topic: str, now: float, most: int = SENT_PER_TURN) -> int:
        """Returns how many."""
        self._router.follow_news(now)
        if self._is_paused or topic in self._backlogs or topic not in self._queues:
            return 0
        queue, gates, sent = self._queues[topic], self._gates.get(topic), 0
        while queue.waiting and not (gates and queue.waiting[0].serial >= gates[0]):
            if sent == most:
                self._backlogs[topic] = None
                break
            sent += 1
            entry = queue.waiting.popleft()
            queue.under_way.append(entry)
            entry.attempt = Receipt(partial(self._confirm, topic, queue))
            self._send(entry, entry.attempt, now)
        self._confirm(topic, queue, now)
        return sent

    def _send(self, entry: _Entry, attempt: Receipt, now: float) -> None:
        tree, cargo, stage, code = self._router.tree, entry.cargo, entry.stage, 0
        if isinstance(cargo, Parcel):
            envelope = Envelope(tree.epoch, tree.own, stage, cargo.batch.nice)
            code = self._forwarding.pass_batch(cargo.topic, cargo.batch, envelope, None, attempt, now)
        elif cargo:
            envelope = Envelope(tree.epoch, tree.own, stage, cargo.nice, entry.marks)
            self._forwarding.pass_gap(cargo.topic, cargo.notice, cargo.born, envelope, None, attempt, now)
        attempt.release(now, code)

    def _confirm(self, topic: str, queue: _Queue, now: float) -> None:
        while queue.under_way and (attempt := queue.under_way[0].attempt) and not attempt.holds:
            entry = queue.under_way.popleft()
            if isinstance(entry.cargo, Parcel) and not entry.is_replay:
                self.bytes -= entry.cargo.batch.weight
                is_addressed = entry.cargo.batch.head.handling.recipient is not None
                (self._release_supplies if is_addressed else self.absences.keep)(entry.cargo)
            if entry.receipt:
                entry.receipt.release(now, attempt.code)
        if not queue.under_way and not queue.waiting and self._queues.get(topic) is queue:
            del self._queues[topic]

    def _hold_supplies(self, parcel: Parcel) -> None:
        for supply in parcel.supplies:
            self._router.hold(supply)

    def _release_supplies(self, parcel: Parcel) -> None:
        for supply in parcel.supplies:
            self._router.release(supply)
