"""The way of a batch or a gap through one broker of the network."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.local_delivery import LocalDelivery
from pubsub_udp.cluster.tree.neighbour import Neighbour
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.transport.records import Incoming, Record
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import GAP, Code, GapNotice
from pubsub_udp.wire.envelope import (
    DESCENDING,
    RECENT,
    REPLAYED,
    UNNOTICED,
    Envelope,
    marked_brokers,
    unwrap,
    wrap,
)
from pubsub_udp.wire.header import Kind


class _Arrival(NamedTuple):
    topic: str
    receipt: Receipt
    cargo: Batch | GapNotice
    born: float
    envelope: Envelope
    came_from: Hop


class Forwarding:
    def __init__(
        self,
        router: Router,
        core: BrokerCore,
        arrivals: LocalDelivery,
        neighbour: Callable[[Hop], Neighbour],
        unnoticed: Callable[[], float],
    ) -> None:
        self._unnoticed = unnoticed
        self.wasted = 0  # messages that came, and that nobody here or further on wanted
        self._router = router
        self._core = core
        self._arrivals = arrivals
        self._neighbour = neighbour
        self._held: dict[tuple[int, int, int], deque[_Arrival]] = {}  # by epoch, link and channel

    def receive(self, neighbour: Neighbour, incoming: Incoming, now: float) -> None:
        body, envelope = unwrap(incoming.body)
        cargo = (
            GAP.decode(body)
            if incoming.kind == Kind.GAP
            else Batch(decode_batch_head(body), body, incoming.born, now, envelope.nice)
        )
        self._router.update_tree(now)
        if envelope.epoch != self._router.tree.epoch or not (admitted := neighbour.admit(incoming)):
            neighbour.discard(incoming, now)
            return
        arrival = _Arrival(*admitted, cargo, incoming.born, envelope, neighbour.hop)
        channel = envelope.epoch, neighbour.hop.link, incoming.channel
        if channel in self._held or self._lacks_room(arrival):
            # Its receipt and its credit wait with it, which holds its publisher back and bounds the memory.
            self._held.setdefault(channel, deque()).append(arrival)
            self._core.log.room_waiters[self._release_held] = None
        else:
            self._pass_on(arrival, now)

    def _lacks_room(self, arrival: _Arrival) -> bool:
        """Return whether the batch has to be stored here, and does not fit at present."""
        envelope = arrival.envelope
        if not isinstance(arrival.cargo, Batch) or envelope.origin == self._router.tree.own:
            return False
        is_delivered_here = bool(envelope.stage & DESCENDING) or self._router.model.upstream is None
        return is_delivered_here and self._core.log.must_hold_back(arrival.topic, len(arrival.cargo.body))

    def _release_held(self, now: float) -> bool:
        """Pass on what fits by now, and return whether anything still waits."""
        self._router.update_tree(now)
        for channel, arrivals in list(self._held.items()):
            # What came in an earlier epoch is dropped, since its origin sends it again.
            while arrivals and channel[0] == self._router.tree.epoch and not self._lacks_room(arrivals[0]):
                self._pass_on(arrivals.popleft(), now)
            if not arrivals or channel[0] != self._router.tree.epoch:
                del self._held[channel]
        return bool(self._held)

    def _pass_on(self, arrival: _Arrival, now: float) -> None:
        topic, receipt, cargo, born, envelope, came_from = arrival
        if isinstance(cargo, Batch):
            receipt.release(now, self.pass_batch(topic, cargo, envelope, came_from, receipt, now))
        else:
            self.pass_gap(topic, cargo, born, envelope, came_from, receipt, now)
            receipt.release(now)

    def pass_batch(
        self, topic: str, batch: Batch, envelope: Envelope, came_from: Ingress, receipt: Receipt, now: float
    ) -> Code:
        model = self._router.model
        if not envelope.stage & DESCENDING:
            if model.upstream:
                self._send(model.upstream, topic, batch, envelope, receipt)
                return Code.OK
            envelope, came_from = envelope._replace(stage=envelope.stage | DESCENDING), None
        if batch.head.handling.recipient is not None:
            return self._pass_addressed(topic, batch, envelope, came_from, receipt, now)
        is_own = envelope.origin == self._router.tree.own
        delivered = not is_own and self._deliver(topic, batch, envelope, receipt, now)
        opened = OpenedBatch(batch)
        shares = model.route(topic, opened, came_from, envelope.origin, envelope.marks)
        for hop, positions, bloom in shares:
            for part in [batch] if positions is None else opened.parts(positions, filtered=False):
                self._send(hop, topic, part, envelope._replace(marks=bloom), receipt)
        if not shares and not delivered and not is_own:
            self.wasted += batch.head.messages if came_from else 0
            self._core.context.trace.note_batch("dropped", topic, batch, why="no subscription matches")
        elif (
            not shares
            and is_own
            and model.trace.watchers
            and not self._core.subscriptions.match(topic, batch)
        ):
            self._core.context.trace.note_batch("dropped", topic, batch, why="no subscription matches")
        return Code.OK

    def pass_gap(
        self,
        topic: str,
        gap: GapNotice,
        born: float,
        envelope: Envelope,
        came_from: Ingress,
        receipt: Receipt,
        now: float,
    ) -> None:
        """It takes the way of its topic's batches, so that it keeps its place among them."""
        router = self._router
        if envelope.stage & DESCENDING or router.model.upstream is None:
            came_from = came_from if envelope.stage & DESCENDING else None
            envelope = envelope._replace(stage=envelope.stage | DESCENDING)
            brokers = marked_brokers(envelope.marks)
            towards = dict.fromkeys(map(router.hop_towards, brokers))
            hops = [hop for hop in towards if hop and hop is not came_from]
            if router.tree.own in brokers:
                self._deliver_gap(topic, gap, born, envelope, now)
        else:
            hops = [router.model.upstream]
        for hop in hops:
            record = Record(Kind.GAP, wrap(GAP.encode(gap), envelope), born)
            self._neighbour(hop).forward(topic, envelope.nice, record, receipt)

    def _deliver_gap(self, topic: str, gap: GapNotice, born: float, envelope: Envelope, now: float) -> None:
        if envelope.stage & UNNOTICED:
            self._arrivals.tell_all(topic, made_before=born, made_after=born - self._unnoticed())
        elif envelope.stage & RECENT:
            self._arrivals.tell_all(topic, made_before=born)
        else:
            self._arrivals.deliver_gap(topic, gap, envelope.origin, envelope.nice, born, now)

    def _deliver(self, topic: str, batch: Batch, envelope: Envelope, receipt: Receipt, now: float) -> bool:
        def accepts(subscription: Subscription) -> bool:
            if self._router.model.reaches(subscription.client, envelope.marks):
                return True
            self._arrivals.note_passed_over(batch.head.stream, now)
            return False

        deliver = self._arrivals.deliver_replayed if envelope.stage & REPLAYED else self._arrivals.deliver
        return deliver(topic, batch, envelope.origin, receipt, now, accepts)

    def _pass_addressed(
        self, topic: str, batch: Batch, envelope: Envelope, came_from: Ingress, receipt: Receipt, now: float
    ) -> Code:
        route = self._router.directory.route_to(batch.head.handling.recipient or "")
        if route and route.broker == self._router.tree.own:
            code = self._arrivals.deliver_addressed(topic, batch, envelope.origin, receipt, now)
        elif route and (hop := self._router.hop_towards(route.broker)) and hop is not came_from:
            self._send(hop, topic, batch, envelope, receipt)
            code = Code.OK
        else:
            code = Code.NO_SUCH_CLIENT
        if code != Code.OK:
            self._core.context.trace.note_batch(
                "dropped", topic, batch, why="its recipient is not subscribed"
            )
        return code

    def _send(self, hop: Hop, topic: str, batch: Batch, envelope: Envelope, receipt: Receipt) -> None:
        neighbour = self._neighbour(hop)
        neighbour.sent["publications"] += batch.head.messages
        neighbour.forward(
            topic, batch.nice, Record(Kind.PUBLICATION, wrap(batch.body, envelope), batch.born), receipt
        )
        self._core.context.trace.note_batch("forwarded", topic, batch, to=hop.name)
