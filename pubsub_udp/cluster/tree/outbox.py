"""Holds what this broker's publishers have sent, until every broker in reach that wants it has it.

Each topic has a queue, whose entries are sent and confirmed in order. Only the origin of a batch ever sends
it again. When the tree changes, sending pauses until routing has converged. Then the brokers that have come
into reach get a replay of what was confirmed without them (`catch_up.py`), and after that everything that is
unconfirmed is sent again. So a broker gets each stream without holes, and needs only to skip the repeats.
A broker that is behind on a topic is left out of its batches, and gets them from the store (`backlogs.py`).

In the `advertise` model, no subscription leads here until a topic is advertised. So a batch holds its
advertisements until it is confirmed, and is not sent before the subscriptions have come in answer to them.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.cluster.tree.catch_up import CatchUp, Gap, NumberedBatch, ReplayItem
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.late_batches import lateness_us
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.filters import EVERYTHING, Filter
from pubsub_udp.wire.envelope import REPLAYED, Envelope, mark_brokers
from pubsub_udp.wire.peering import RemoteAdvertisement

LINGER: Final = 2.0  # seconds for which a topic stays advertised for a publisher that has no session
SENT_PER_TURN: Final = 500  # Sending a whole backlog at once could take longer than a link may be silent.


@dataclass(slots=True)
class _Entry:
    payload: Batch | Gap | None  # An entry with None only waits for the entries before it.
    receipt: Receipt | None
    serial: int = -1
    advertisements: Sequence[RemoteAdvertisement] = ()
    flags: int = 0  # for its envelope
    attempt: Receipt | None = None  # the receipt of its latest sending


@dataclass(slots=True)
class _Queue:
    waiting: deque[_Entry] = field(default_factory=deque)
    in_flight: deque[_Entry] = field(default_factory=deque)


class Outbox:
    def __init__(
        self, router: Router, forwarding: Forwarding, catch_up: CatchUp, incarnations: Incarnations
    ) -> None:
        self.bytes = 0
        self.left_out: dict[str, list[int]] = {}  # by topic
        self._held_for: dict[str, set[int]] = {}  # Each topic waits until those brokers have caught up.
        self._router = router
        self._forwarding = forwarding
        self._catch_up = catch_up
        self._incarnations = incarnations
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self._serial = 0
        self._barriers: dict[str, deque[int]] = {}  # by topic: the serials that wait for an advertisement
        self._lingering: dict[RemoteAdvertisement, float] = {}
        self._is_paused = False
        self.due: OrderedDict[str, None] = OrderedDict()  # topics that `advance` sends, in turns
        self._replay_advertisements: dict[RemoteAdvertisement, None] = {}

    @property
    def is_empty(self) -> bool:
        return not self._queues

    @property
    def is_drained(self) -> bool:
        return not self._queues and not self._is_paused

    def advertisements_for(self, topic: str, filters: Sequence[Filter]) -> list[RemoteAdvertisement]:
        """Return the advertisements that such messages need in this routing model."""
        if not self._router.model.needs_advertisements or topic.startswith("$"):
            return []
        return [RemoteAdvertisement(topic, str(where)) for where in filters]

    def advertise(self, advertisement: RemoteAdvertisement) -> None:
        """Hold the advertisement. If it is new, later batches of its topic wait for the subscriptions."""
        if self._router.hold(advertisement) and self._router.hops:
            self._barriers.setdefault(advertisement.topic, deque()).append(self._serial)
            self._router.when_settled(partial(self._lift_barrier, advertisement.topic))

    def put(
        self, topic: str, batch: Batch, advertised: Sequence[Filter], receipt: Receipt | None, now: float
    ) -> None:
        """Queue a batch. Without a receipt its publisher has no session, so its advertisements linger."""
        advertisements = self.advertisements_for(topic, advertised)
        for advertisement in advertisements:
            self.advertise(advertisement)
            if receipt is None:
                if advertisement not in self._lingering:
                    self._router.hold(advertisement)
                self._lingering[advertisement] = now
        self.bytes += batch.weight
        self._enqueue(topic, _Entry(batch, receipt, self._serial, advertisements), now)

    def wait_for_earlier(self, topic: str, receipt: Receipt, now: float) -> None:
        """Hold the receipt until all that is queued for the topic is confirmed."""
        if topic in self._queues:
            self._enqueue(topic, _Entry(None, receipt, self._serial), now)

    def leave_out(self, topic: str, broker: int) -> None:
        self.left_out.setdefault(topic, []).append(broker)

    def hold_for(self, topic: str, broker: int) -> None:
        """Send nothing more of the topic until the broker is taken in again."""
        self._held_for.setdefault(topic, set()).add(broker)

    def take_in(self, topic: str, broker: int) -> None:
        """Send the topic's batches to that broker too, from the first that has not been sent."""
        self.left_out[topic].remove(broker)
        self._held_for.get(topic, set()).discard(broker)
        if not self.left_out[topic]:
            del self.left_out[topic]
            self._held_for.pop(topic, None)
        if topic in self._queues and not self._is_paused:
            self.due[topic] = None

    def take_all_in(self) -> None:
        self.left_out, self._held_for = {}, {}

    def start_of_first_unconfirmed(self, topic: str) -> int | None:
        """Return an offset in the topic's log, or None if no batch of that log is here."""
        queue = self._queues.get(topic)
        batch = _first_logged(chain(queue.in_flight, queue.waiting)) if queue else None
        return batch.offset if batch else None

    def end_of_first_unsent(self, topic: str) -> int | None:
        batch = _first_logged(self._queues[topic].waiting) if topic in self._queues else None
        return batch.offset + batch.head.messages if batch else None

    def on_epoch(self, before: Tree, now: float) -> None:
        self._is_paused = True
        self.due.clear()
        for queue in self._queues.values():
            entries = [entry for entry in (*queue.in_flight, *queue.waiting) if not entry.flags & REPLAYED]
            queue.in_flight, queue.waiting = deque(), deque(entries)
        tree = self._router.tree
        serials = (queue.waiting[0].serial for queue in self._queues.values() if queue.waiting)
        confirmed_to = min((batch.arrived for batch in self._waiting_batches()), default=now)
        self._catch_up.on_epoch(before, tree, min(serials, default=self._serial), confirmed_to, now)
        self._incarnations.set_replaying(bool(self._catch_up.owed_in(tree)), now)
        self._advertise_for_replay(self._catch_up.kept_for(tree))  # Doing it now saves healing a round.
        self._router.when_settled(partial(self._resume, tree))

    def advance(self, now: float) -> None:
        self._router.update_tree(now)
        allowed = SENT_PER_TURN
        while self.due and allowed > 0:
            topic, _ = self.due.popitem(last=False)
            allowed -= max(1, self._send_waiting(topic, now, allowed))

    def review(self, now: float) -> None:
        for advertisement in [each for each, used_at in self._lingering.items() if now - used_at > LINGER]:
            del self._lingering[advertisement]
            self._router.release(advertisement)

    def _waiting_batches(self) -> Iterator[Batch]:
        payloads = (entry.payload for queue in self._queues.values() for entry in queue.waiting)
        return (each for each in payloads if isinstance(each, Batch))

    def _resume(self, tree: Tree, now: float) -> None:
        """Send the replay, and then all that is unconfirmed. If the tree changes, both start again."""
        if tree is not self._router.tree:
            return
        replay = self._catch_up.replay(tree, self._waiting_batches())
        if self._advertise_for_replay(replay):
            self._router.when_settled(partial(self._resume, tree))
            return
        done = Receipt(partial(self._end_replay, self._catch_up.owed_in(tree)))
        for topic, payload, flags in reversed(replay):
            done.hold()
            self._queues[topic].waiting.appendleft(_Entry(payload, done, flags=REPLAYED | flags))
        done.release(now)
        self._is_paused = False
        self.due = OrderedDict.fromkeys(self._queues)

    def _advertise_for_replay(self, replay: Iterable[ReplayItem]) -> bool:
        """Return whether any advertisement is new, so that its subscriptions have yet to come."""
        topics = dict.fromkeys(topic for topic, payload, _ in replay if isinstance(payload, Batch))
        needed = (each for topic in topics for each in self.advertisements_for(topic, [EVERYTHING]))
        new = [each for each in needed if each not in self._replay_advertisements]
        for advertisement in new:
            self._replay_advertisements[advertisement] = None
            self._router.hold(advertisement)
        return bool(new)

    def _end_replay(self, brokers: list[int], now: float) -> None:
        self._catch_up.on_replayed(brokers, now)
        self._incarnations.set_replaying(False, now)
        while self._replay_advertisements:
            self._router.release(self._replay_advertisements.popitem()[0])

    def _enqueue(self, topic: str, entry: _Entry, now: float) -> None:
        self._serial += 1
        if entry.receipt:
            entry.receipt.hold()
        self._queues[topic].waiting.append(entry)
        self._send_waiting(topic, now)

    def _lift_barrier(self, topic: str, now: float) -> None:
        self._barriers[topic].popleft()
        if not self._barriers[topic]:
            del self._barriers[topic]
        self._send_waiting(topic, now)

    def _send_waiting(self, topic: str, now: float, most: int = SENT_PER_TURN) -> int:
        """Send the topic's entries up to its first barrier, and return how many were sent."""
        self._router.update_tree(now)
        if self._is_paused or topic in self.due or topic not in self._queues:
            return 0
        queue, barriers, sent = self._queues[topic], self._barriers.get(topic), 0
        while queue.waiting and not (barriers and queue.waiting[0].serial >= barriers[0]):
            if topic in self.left_out and self._must_wait(topic, queue.waiting[0]):
                break
            if sent == most:
                self.due[topic] = None
                break
            sent += 1
            entry = queue.waiting.popleft()
            queue.in_flight.append(entry)
            entry.attempt = Receipt(partial(self._confirm, topic, queue))
            self._send(topic, entry, entry.attempt, now)
        self._confirm(topic, queue, now)
        return sent

    def _must_wait(self, topic: str, entry: _Entry) -> bool:
        """A batch for one recipient is in no backlog, so it waits until that one's broker has caught up."""
        recipient = entry.payload.head.handling.recipient if isinstance(entry.payload, Batch) else None
        route = self._router.directory.route_to(recipient) if recipient else None
        return bool(self._held_for.get(topic) or (route and route.broker in self.left_out[topic]))

    def _send(self, topic: str, entry: _Entry, attempt: Receipt, now: float) -> None:
        tree, payload, code = self._router.tree, entry.payload, 0
        if isinstance(payload, Batch):
            envelope = Envelope(tree.epoch, tree.own, entry.flags, payload.nice)
            if entry.flags & REPLAYED:
                envelope = envelope._replace(lateness_us=lateness_us(payload))
            left_out = self.left_out.get(topic, ())
            code = self._forwarding.pass_batch(topic, payload, envelope, None, attempt, now, left_out)
        elif payload:
            marks = mark_brokers(payload.brokers)
            envelope = Envelope(tree.epoch, tree.own, entry.flags, payload.nice, marks)
            self._forwarding.pass_gap(topic, payload.notice, payload.born, envelope, None, attempt, now)
        attempt.release(now, code)

    def _confirm(self, topic: str, queue: _Queue, now: float) -> None:
        while queue.in_flight and (attempt := queue.in_flight[0].attempt) and not attempt.holds:
            entry = queue.in_flight.popleft()
            if isinstance(batch := entry.payload, Batch) and not entry.flags & REPLAYED:
                self.bytes -= batch.weight
                if batch.head.handling.recipient is None:
                    self._catch_up.on_confirmed(NumberedBatch(entry.serial, topic, batch))
                for advertisement in entry.advertisements:
                    self._router.release(advertisement)
            if entry.receipt:
                entry.receipt.release(now, attempt.code)
        if not queue.in_flight and not queue.waiting and self._queues.get(topic) is queue:
            del self._queues[topic]
            assert self._queues or not self.bytes, "an empty outbox counts bytes"


def _first_logged(entries: Iterable[_Entry]) -> Batch | None:
    payloads = (entry.payload for entry in entries if not entry.flags & REPLAYED)
    return next((each for each in payloads if isinstance(each, Batch) and each.log_id), None)
