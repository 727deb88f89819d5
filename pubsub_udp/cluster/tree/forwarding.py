"""Passes a batch or a gap through one broker: to its subscribers, and to the next hops that the model names.

Every hop holds the receipt until its own is answered, so the origin learns when all brokers have the batch.
What was sent in an earlier epoch is discarded, because its origin sends it again on the new tree.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.local_delivery import LocalDelivery
from pubsub_udp.cluster.tree.neighbour import Neighbour, Neighbours
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.transport.records import Incoming, Record
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import GAP, Code, GapNotice
from pubsub_udp.wire.envelope import (
    BACKLOG,
    DESCENDING,
    LEAVES_OUT,
    RECENT,
    REPLAYED,
    UNNOTICED,
    Envelope,
    leaving_out,
    marked_brokers,
    split_left_out,
)
from pubsub_udp.wire.header import MAX_NICE, Kind


class _Arrival(NamedTuple):
    topic: str
    receipt: Receipt
    payload: Batch | GapNotice
    born: float
    envelope: Envelope
    came_from: Hop
    left_out: Sequence[int]


@dataclass
class Forwarding:
    router: Router
    core: BrokerCore
    local: LocalDelivery
    neighbours: Neighbours
    incarnations: Incarnations
    wasted: int = 0  # This counts the messages that came, and that nobody here or further on wanted.
    _held: dict[tuple[int, int, int], deque[_Arrival]] = field(
        default_factory=dict
    )  # by epoch, link and channel

    def receive(self, neighbour: Neighbour, incoming: Incoming, now: float) -> None:
        body, envelope = neighbour.unwrap(incoming)
        left_out: Sequence[int] = ()
        if envelope.stage & LEAVES_OUT:
            envelope, left_out = split_left_out(envelope)
        payload = (
            GAP.decode(body)
            if incoming.kind == Kind.GAP
            else Batch(decode_batch_head(body), body, incoming.born, now, envelope.nice)
        )
        self.router.update_tree(now)
        if envelope.epoch != self.router.tree.epoch or not (admitted := neighbour.admit(incoming)):
            neighbour.discard(incoming, now)
            return
        arrival = _Arrival(*admitted, payload, incoming.born, envelope, neighbour.hop, left_out)
        channel = envelope.epoch, neighbour.hop.link, incoming.channel
        if channel in self._held or self._lacks_room(arrival):
            # Its receipt and its credit wait with it, which holds its publisher back and bounds the memory.
            self._held.setdefault(channel, deque()).append(arrival)
            self.core.log.space_waiters[self._release_held] = None
        else:
            self._pass_on(arrival, now)
            neighbour.await_receipt(arrival.receipt, now)

    def _lacks_room(self, arrival: _Arrival) -> bool:
        """Return whether the batch has to be stored here, and does not fit at present."""
        envelope = arrival.envelope
        if not isinstance(arrival.payload, Batch) or envelope.origin == self.router.tree.own:
            return False
        if envelope.stage & BACKLOG:
            is_delivered_here = self.router.tree.own in marked_brokers(envelope.marks)
        else:
            is_delivered_here = bool(envelope.stage & DESCENDING) or self.router.model.upstream is None
            is_delivered_here &= self.router.tree.own not in arrival.left_out
        return is_delivered_here and self.core.log.must_hold_back(arrival.topic, len(arrival.payload.body))

    def _release_held(self, now: float) -> bool:
        """Pass on what fits by now, and return whether anything still waits."""
        self.router.update_tree(now)
        for channel, arrivals in list(self._held.items()):
            # What came in an earlier epoch is dropped, since its origin sends it again.
            while arrivals and channel[0] == self.router.tree.epoch and not self._lacks_room(arrivals[0]):
                self._pass_on(arrivals.popleft(), now)
            if not arrivals or channel[0] != self.router.tree.epoch:
                del self._held[channel]
        return bool(self._held)

    def _pass_on(self, arrival: _Arrival, now: float) -> None:
        topic, receipt, payload, born, envelope, came_from, left_out = arrival
        code = Code.OK
        if not isinstance(payload, Batch):
            self.pass_gap(topic, payload, born, envelope, came_from, receipt, now)
        elif envelope.stage & BACKLOG:
            self.pass_backlog(topic, payload, envelope, came_from, receipt, now)
        else:
            code = self.pass_batch(topic, payload, envelope, came_from, receipt, now, left_out)
        receipt.release(now, code)

    def pass_backlog(
        self, topic: str, batch: Batch, envelope: Envelope, came_from: Ingress, receipt: Receipt, now: float
    ) -> None:
        """Send a batch straight to the broker that it was kept for. It yields each link to live batches."""
        for broker in marked_brokers(envelope.marks)[:1]:
            if broker == self.router.tree.own:
                self.local.deliver_backlog(
                    topic, batch, self._origin_of(envelope), receipt, now, envelope.lateness_us
                )
            elif (hop := self.router.hop_towards(broker)) and hop is not came_from:
                self._send(hop, topic, replace(batch, nice=MAX_NICE), envelope, receipt, ())

    def pass_batch(
        self,
        topic: str,
        batch: Batch,
        envelope: Envelope,
        came_from: Ingress,
        receipt: Receipt,
        now: float,
        left_out: Sequence[int] = (),
    ) -> Code:
        """The brokers that are `left_out` get the batch later, as part of their backlog."""
        model = self.router.model
        if not envelope.stage & DESCENDING:
            if model.upstream:
                self._send(model.upstream, topic, batch, envelope, receipt, left_out)
                return Code.OK
            envelope, came_from = envelope._replace(stage=envelope.stage | DESCENDING), None
        if batch.head.handling.recipient is not None:
            return self._pass_addressed(topic, batch, envelope, came_from, receipt, now, left_out)
        is_own = envelope.origin == self.router.tree.own
        delivered = not is_own and (
            self.router.tree.own in left_out or self._deliver(topic, batch, envelope, receipt, now)
        )
        opened = OpenedBatch(batch)
        next_hops = model.route(topic, opened, came_from, envelope.origin, envelope.marks)
        for hop, positions, bloom in next_hops:
            for part in [batch] if positions is None else opened.parts(positions, filtered=False):
                self._send(hop, topic, part, envelope._replace(marks=bloom), receipt, left_out)
        if not next_hops and not delivered:
            self.wasted += batch.head.messages if came_from and not is_own else 0
            if model.trace.watchers and not (is_own and self.core.subscriptions.match(topic, batch)):
                model.trace.note_batch("dropped", topic, batch, why="no subscription matches")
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
        """Send a gap the way of its topic's batches, so that it keeps its place among them."""
        router = self.router
        if envelope.stage & DESCENDING or router.model.upstream is None:
            came_from = came_from if envelope.stage & DESCENDING else None
            envelope = envelope._replace(stage=envelope.stage | DESCENDING)
            brokers = marked_brokers(envelope.marks)
            towards = dict.fromkeys(map(router.hop_towards, brokers))
            hops = [hop for hop in towards if hop and hop is not came_from]
            if router.tree.own in brokers:
                self._deliver_gap(topic, gap, born, envelope, now)
                if envelope.stage & BACKLOG and self.core.log.has_store:  # It must outlive a crash here.
                    receipt.hold()
                    self.core.log.storage.when_written(receipt.release)
        else:
            hops = [router.model.upstream]
        for hop in hops:
            record = Record(Kind.GAP, GAP.encode(gap), born)
            self.neighbours.at(hop).forward(topic, envelope.nice, record, envelope, receipt)

    def _deliver_gap(self, topic: str, gap: GapNotice, born: float, envelope: Envelope, now: float) -> None:
        if envelope.stage & UNNOTICED:
            self.local.report_unknown_gap(
                topic, made_before=born, made_after=born - self.incarnations.detection_time()
            )
        elif envelope.stage & RECENT:
            self.local.report_unknown_gap(topic, made_before=born, reason=gap.reason)
        else:
            self.local.deliver_gap(topic, gap, self._origin_of(envelope), envelope.nice, born, now)

    def _deliver(self, topic: str, batch: Batch, envelope: Envelope, receipt: Receipt, now: float) -> bool:
        def accepts(subscription: Subscription) -> bool:
            if self.router.model.reaches(subscription.client, envelope.marks):
                return True
            self.local.note_passed_over(batch.head.stream)
            return False

        origin = self._origin_of(envelope)
        if envelope.stage & REPLAYED:
            return self.local.deliver_replayed(
                topic, batch, origin, receipt, now, accepts, envelope.lateness_us
            )
        return self.local.deliver(topic, batch, origin, receipt, now, accepts)

    def _origin_of(self, envelope: Envelope) -> int:
        """Count the runs of a broker with a store as one origin, since each goes on where the last ended."""
        return self.incarnations.identities.origins.get(envelope.origin, envelope.origin)

    def _pass_addressed(
        self,
        topic: str,
        batch: Batch,
        envelope: Envelope,
        came_from: Ingress,
        receipt: Receipt,
        now: float,
        left_out: Sequence[int],
    ) -> Code:
        route = self.router.directory.route_to(batch.head.handling.recipient or "")
        if route is None or route.broker in left_out:
            code = Code.NO_SUCH_CLIENT
        elif route.broker == self.router.tree.own:
            code = self.local.deliver_addressed(topic, batch, self._origin_of(envelope), receipt, now)
        elif (hop := self.router.hop_towards(route.broker)) and hop is not came_from:
            self._send(hop, topic, batch, envelope, receipt, left_out)
            code = Code.OK
        else:
            code = Code.NO_SUCH_CLIENT
        if code != Code.OK:
            self.router.model.trace.note_batch("dropped", topic, batch, why="its recipient is not subscribed")
        return code

    def _reaches_only(self, hop: Hop, envelope: Envelope, brokers: Sequence[int]) -> bool:
        """Return whether a batch on that hop can reach none but these brokers. In doubt, say no."""
        in_reach = self.router.tree.brokers
        is_last_hop = bool(envelope.stage & DESCENDING) and len(in_reach[hop.broker].links) == 1
        return len(brokers) == len(in_reach) - 1 or (is_last_hop and hop.broker in brokers)

    def _send(
        self,
        hop: Hop,
        topic: str,
        batch: Batch,
        envelope: Envelope,
        receipt: Receipt,
        left_out: Sequence[int],
    ) -> None:
        neighbour = self.neighbours.at(hop)
        if envelope.lateness_us and not neighbour.knows_backlogs:
            envelope = envelope._replace(lateness_us=0)
        if left_out and neighbour.knows_backlogs:
            if batch.head.handling.recipient is None and self._reaches_only(hop, envelope, left_out):
                return
            envelope = leaving_out(envelope, left_out)
        neighbour.sent["publications"] += batch.head.messages
        record = Record(Kind.PUBLICATION, batch.body, batch.born)
        neighbour.forward(topic, batch.nice, record, envelope, receipt)
        self.router.model.trace.note_batch("forwarded", topic, batch, to=hop.name)
