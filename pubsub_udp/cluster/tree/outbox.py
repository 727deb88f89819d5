"""What this broker's publishers have sent, until every broker that wants it has it.

Only the origin sends anything again: after a change of the tree, all that is unconfirmed, in order. So each
broker gets a stream without holes from a point that it has passed, and needs only to skip the repeats.

Before that, each broker that has come into reach gets a replay: every message that was confirmed without it,
or a gap. `absences.py` has those for a broker that was awaited, and `newcomers.py` for any other.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.cluster.tree.absences import Absences, Loss
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.lately import Parcel
from pubsub_udp.cluster.tree.newcomers import Newcomers
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.filters import EVERYTHING, Filter
from pubsub_udp.wire.envelope import RECENT, REPLAYED, Envelope, mark_brokers
from pubsub_udp.wire.peering import RemoteAdvertisement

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
    def __init__(
        self, router: Router, forwarding: Forwarding, core: BrokerCore, incarnations: Incarnations
    ) -> None:
        self.absences = Absences(
            core.context.settings, incarnations.unnoticed, self._hold_supplies, self._release_supplies
        )
        self.bytes = 0
        self._router = router
        self._forwarding = forwarding
        self._incarnations = incarnations
        self._newcomers = Newcomers(core.log.replay_buffer, incarnations)
        self._queues: dict[str, _Queue] = {}
        self._serial = 0
        self._gates: dict[str, deque[int]] = {}  # by topic: serials from which on an advertisement is awaited
        self._lingering: dict[RemoteAdvertisement, float] = {}
        self._is_paused = False
        self._backlogs: OrderedDict[str, None] = OrderedDict()  # topics that `advance` sends, in turns
        self._replay_supplies: dict[
            RemoteAdvertisement, None
        ] = {}  # advertised for batches from the replay buffer

    @property
    def has_work(self) -> bool:
        return bool(self._backlogs)

    @property
    def is_empty(self) -> bool:
        return not self._queues

    @property
    def is_drained(self) -> bool:
        return not self._queues and not self._is_paused

    def supplies(self, topic: str, filters: Sequence[Filter]) -> list[RemoteAdvertisement]:
        """Return the advertisements that such messages need in this routing model."""
        if not self._router.model.needs_advertisements or topic.startswith("$"):
            return []
        return [RemoteAdvertisement(topic, str(where)) for where in filters]

    def advertise(self, supply: RemoteAdvertisement) -> None:
        """Later messages of its topic wait until the subscriptions have come."""
        if self._router.hold(supply) and self._router.hops:
            self._gates.setdefault(supply.topic, deque()).append(self._serial)
            self._router.when_settled(partial(self._open_gate, supply.topic))

    def linger(self, supply: RemoteAdvertisement, now: float) -> None:
        if supply not in self._lingering:
            self.advertise(supply)
        self._lingering[supply] = now

    def put(
        self,
        topic: str,
        batch: Batch,
        supplies: Sequence[RemoteAdvertisement],
        receipt: Receipt | None,
        now: float,
    ) -> None:
        for supply in supplies:
            self.advertise(supply)
        self.bytes += batch.weight
        self._enqueue(topic, _Entry(Parcel(topic, batch, self._serial, supplies), self._serial, receipt), now)

    def wait_for_earlier(self, topic: str, receipt: Receipt, now: float) -> None:
        if topic in self._queues:
            self._enqueue(topic, _Entry(None, self._serial, receipt), now)

    def give_up(self, brokers: Sequence[int]) -> None:
        """Keep nothing more for them."""
        self.absences.forget(brokers)
        self._newcomers.give_up(brokers)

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
        confirmed_to = min((each.batch.arrived for each in self._waiting_parcels()), default=now)
        self._newcomers.on_epoch(before, self._router.tree, self.absences, confirmed_to)
        owes = self._newcomers.among(present) or any(broker in self.absences for broker in present)
        self._incarnations.set_replaying(bool(owes), now)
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

    def _waiting_parcels(self) -> list[Parcel]:
        cargoes = (entry.cargo for queue in self._queues.values() for entry in queue.waiting)
        return [each for each in cargoes if isinstance(each, Parcel)]

    def _resume(self, tree: Tree, now: float) -> None:
        """Send the replay, and then all that is unconfirmed. If the tree changes, both start again."""
        if tree is not self._router.tree:
            return
        returned = self.absences.returned(tree.brokers.__contains__)
        newcomers = self._newcomers.among(tree.brokers)
        kept = self.absences.parcels_for(returned)
        following = {each.batch.head for each in (*kept, *self._waiting_parcels())} if newcomers else ()
        recent = [
            Parcel(topic, batch, -1, ())
            for topic, batch in self._newcomers.batches_for(newcomers)
            if batch.head not in following
        ]
        if self._advertise_for_replay(recent):
            self._router.when_settled(partial(self._resume, tree))
            return
        done = Receipt(partial(self._end_replay, [*returned, *newcomers]))
        entries = [
            _Entry(loss, -1, done, REPLAYED | loss.stage, mark_brokers(concerned))
            for loss, concerned in (*self._newcomers.losses_of(newcomers), *self.absences.losses_of(returned))
        ]
        entries += [_Entry(parcel, -1, done, REPLAYED | RECENT) for parcel in recent]
        entries += [_Entry(parcel, -1, done, REPLAYED) for parcel in kept]
        for entry in reversed(entries):
            topic = entry.cargo.topic if entry.cargo else ""
            (self._queues.get(topic) or self._queues.setdefault(topic, _Queue())).waiting.appendleft(entry)
        done.release(now)
        self._is_paused = False
        self._backlogs = OrderedDict.fromkeys(self._queues)

    def _advertise_for_replay(self, parcels: list[Parcel]) -> bool:
        """Return whether any advertisement is new, so that its subscriptions have yet to come."""
        count = len(self._replay_supplies)
        for topic in dict.fromkeys(each.topic for each in parcels):
            for supply in self.supplies(topic, [EVERYTHING]):
                if supply not in self._replay_supplies:
                    self._replay_supplies[supply] = None
                    self._router.hold(supply)
        return len(self._replay_supplies) > count

    def _end_replay(self, brokers: list[int], now: float) -> None:
        self.absences.forget(brokers)
        self._newcomers.on_replayed(brokers)
        self._incarnations.set_replaying(False, now)
        while self._replay_supplies:
            self._router.release(self._replay_supplies.popitem()[0])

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
            assert self._queues or not self.bytes, "an empty outbox counts bytes"

    def _hold_supplies(self, parcel: Parcel) -> None:
        for supply in parcel.supplies:
            self._router.hold(supply)

    def _release_supplies(self, parcel: Parcel) -> None:
        for supply in parcel.supplies:
            self._router.release(supply)
