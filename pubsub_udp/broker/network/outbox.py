"""What this broker's publishers have sent, until every broker that wants it has it.

Only the origin sends anything again: after a change of the tree, all that is unconfirmed, in order. So each
broker gets a stream without holes from a point that it has passed, and needs only to skip the repeats.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.network.absences import Absences, Loss, Parcel
from pubsub_udp.broker.network.forwarding import Forwarding
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.routing.router import Router
from pubsub_udp.routing.topology import Tree
from pubsub_udp.wire.envelope import REPLAYED, Envelope, mark_brokers
from pubsub_udp.wire.peering import Supply

LINGER: Final = 2.0  # how long a topic stays advertised for a publisher that has no session


class _Entry:
    __slots__ = ("attempt", "cargo", "is_replay", "marks", "receipt", "serial")

    def __init__(self, cargo: Parcel | Loss | None, serial: int, receipt: Receipt | None) -> None:
        self.cargo = cargo  # None only waits for those before it
        self.serial = serial
        self.receipt = receipt
        self.is_replay = False
        self.marks = b""
        self.attempt: Receipt | None = None
        if receipt:
            receipt.hold()


class _Queue:
    """One topic's entries. They leave, and are confirmed, in order."""

    __slots__ = ("under_way", "waiting")

    def __init__(self) -> None:
        self.waiting: deque[_Entry] = deque()
        self.under_way: deque[_Entry] = deque()


class Outbox:
    def __init__(self, router: Router, forwarding: Forwarding, keep_bytes: int) -> None:
        self.absences = Absences(keep_bytes, self._release_supplies)
        self.bytes = 0
        self._router = router
        self._forwarding = forwarding
        self._queues: dict[str, _Queue] = {}
        self._serial = 0
        self._gates: dict[str, deque[int]] = {}  # by topic: serials from which on an advertisement is awaited
        self._lingering: dict[Supply, float] = {}
        self._is_paused = False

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

    def on_epoch(self, before: Tree, now: float) -> None:
        self._is_paused = True
        for queue in self._queues.values():
            entries = [entry for entry in (*queue.under_way, *queue.waiting) if not entry.is_replay]
            queue.under_way, queue.waiting = deque(), deque(entries)
        waiting = [queue.waiting[0].serial for queue in self._queues.values() if queue.waiting]
        for broker, state in before.brokers.items():
            if broker not in self._router.tree.brokers and not state.leaving:
                self.absences.on_left(broker, state.name, min(waiting, default=self._serial), now)
        self._router.when_settled(partial(self._resume, self._router.tree))

    def review(self, now: float) -> None:
        for supply in [each for each, used_at in self._lingering.items() if now - used_at > LINGER]:
            del self._lingering[supply]
            self._router.release(supply)

    def _resume(self, tree: Tree, now: float) -> None:
        if tree is not self._router.tree:
            return
        self._is_paused = False
        if returned := self.absences.returned(tree.brokers.__contains__):
            self._replay(returned, now)
        for topic in list(self._queues):
            self._send_waiting(topic, now)

    def _replay(self, brokers: list[int], now: float) -> None:
        """If the tree changes before all is confirmed, it starts again."""
        done, entries = Receipt(lambda _: self.absences.forget(brokers)), []
        for loss, concerned in self.absences.losses_of(brokers):
            entries.append(_Entry(loss, -1, done))
            entries[-1].marks = mark_brokers(concerned)
        entries += [_Entry(parcel, -1, done) for parcel in self.absences.parcels_for(brokers)]
        for entry in reversed(entries):
            entry.is_replay = True
            self._queues.setdefault(entry.cargo.topic if entry.cargo else "", _Queue()).waiting.appendleft(
                entry
            )
        done.release(now)

    def _enqueue(self, topic: str, entry: _Entry, now: float) -> None:
        self._serial += 1
        (self._queues.get(topic) or self._queues.setdefault(topic, _Queue())).waiting.append(entry)
        self._send_waiting(topic, now)

    def _open_gate(self, topic: str, now: float) -> None:
        self._gates[topic].popleft()
        if not self._gates[topic]:
            del self._gates[topic]
        if topic in self._queues:
            self._send_waiting(topic, now)

    def _send_waiting(self, topic: str, now: float) -> None:
        self._router.follow_news(now)
        if self._is_paused:
            return
        queue, gates = self._queues[topic], self._gates.get(topic)
        while queue.waiting and not (gates and queue.waiting[0].serial >= gates[0]):
            entry = queue.waiting.popleft()
            queue.under_way.append(entry)
            entry.attempt = Receipt(partial(self._confirm, topic, queue))
            self._send(entry, entry.attempt, now)
        self._confirm(topic, queue, now)

    def _send(self, entry: _Entry, attempt: Receipt, now: float) -> None:
        tree, cargo, code = self._router.tree, entry.cargo, 0
        stage = REPLAYED if entry.is_replay else 0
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

    def _release_supplies(self, parcel: Parcel) -> None:
        for supply in parcel.supplies:
            self._router.release(supply)
