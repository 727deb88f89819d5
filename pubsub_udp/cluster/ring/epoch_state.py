"""Runs one epoch at one broker: it takes over the topics that it owns, and follows the owners of others.

The broker stops writing, and reports each of its replicas to that topic's owner. The epoch *begins* here once
all members have reported. For each of its topics the owner then waits until `Handover` allows it to go on,
fetches the newest replica unless it has that, starts to sync the followers, and opens the topic. A follower
takes changes only from the topic's owner, and acknowledges them only once its storage has them. Replicas from
earlier epochs are deleted only when this epoch is complete.
"""

from collections.abc import Mapping
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.log.storage import Entry
from pubsub_udp.cluster.ring.checks import check_change, check_copy, check_report, require
from pubsub_udp.cluster.ring.handover import Handover, Recovery
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.cluster.ring.replication import Replication
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire import copies
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import GapReason
from pubsub_udp.wire.copies import Fetch, ReplicaPosition, ReplicaReport, SubscriptionRecord
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import Capacity

PER_REPORT: Final = 1000
OPENED_AT_ONCE: Final = 500
EPOCH_KINDS: Final = frozenset(
    {Kind.HOLDINGS, Kind.FETCH, Kind.COPY, Kind.AMENDMENT, Kind.STATE, Kind.PROBE, Kind.HELD}
)


class EpochState:
    def __init__(self, core: BrokerCore, membership: Membership, capacities: Mapping[int, Capacity]) -> None:
        assert membership.view
        self.view, self.member_ids = membership.view, membership.member_ids
        self.handover = Handover(self.view)
        self.replication = Replication(self.view, core.log.state, membership, capacities)
        self.placement = self.replication.placement
        self.has_begun = False
        self.unblocked_at = 0.0  # when it last opened a topic that clients may have been waiting for
        self._own = membership.own.broker
        self._membership = membership
        self._core = core
        self._log = core.log
        self._logs = core.log.state.logs
        self._pending: dict[str, None] = {}  # topics that have replicas, and are not open yet
        self._to_try: list[str] = []
        self._fetching: dict[str, int] = {}  # by topic: from which broker
        self._subscriptions: dict[int, SubscriptionRecord] = {}  # from the reports, by key
        self._are_subscriptions_current = False  # They come from a broker that has missed no change.
        self._restored_at_version: int | None = None
        self._is_written = False
        self._has_reported = False

    @property
    def has_work(self) -> bool:
        return bool(self._to_try) or self.replication.has_work

    def owns(self, key: str) -> bool:
        return self.placement.owner(key).broker == self._own

    def unavailable_reason(self, topic: str | None) -> str | None:
        """Return why the topic, or with None some topic of this broker, is not open in a running epoch."""
        if topic is not None and topic not in self._log.state.open_logs and not self.owns(topic):
            return f"the broker {self.placement.owner(topic).name!r} owns it"
        if topic in self._log.state.open_logs and topic not in self._pending:
            return None
        recovery = self.handover.recovery_of_all() if topic is None else self.handover.recovery(topic)
        if recovery == Recovery.WAIT:
            names = ", ".join(sorted({member.name for member in self.handover.awaited}))
            return f"most copies of the topic are on brokers that are cut off: {names}"
        is_pending = self._pending if topic is None else topic in self._pending
        if is_pending and self._log.state.storage.reservations.left < 0:
            return "the ring is handing topics over to a member whose disk is nearly full; make room there"
        return "the ring is handing topics over" if is_pending else None

    def depends_on(self, broker: int) -> bool:
        """Return whether a topic that is not open yet may have to be fetched from that broker."""
        return any(broker in self.handover.positions[topic] for topic in self._pending)

    def start(self, now: float) -> None:
        """Stop all writing, close the topics that have moved, and delete the replicas that are outdated."""
        owned, floor = self._log.state.open_logs, self.view.floor
        self._log.suspend(now)
        self._log.state.commits.replicator = self.replication
        for topic in [
            each for each in owned if not self.owns(each) or self._logs.by_topic.peek(each).epoch < floor
        ]:
            self._log.close(topic, now)
        self._delete_replicas_before(floor)
        for peer in self._membership.mesh.peers.values():  # The view goes ahead of the records that need it.
            peer.send(Kind.REDIRECT, self._membership.encoded_view)

    def report(self, now: float) -> None:
        self._has_reported = True
        for broker, positions in self._positions_by_owner().items():
            self._report_to(broker, positions, now)

    def on_linked(self, broker: int, now: float) -> None:
        """Repeat a former member's report, since the failure of its links brings no new view."""
        if self._has_reported and not self._membership.is_member and broker in self.member_ids:
            self._report_to(broker, self._positions_by_owner()[broker], now)

    def _positions_by_owner(self) -> dict[int, list[ReplicaPosition]]:
        by_owner: dict[int, list[ReplicaPosition]] = {broker: [] for broker in self.member_ids}
        for log in self._logs.by_topic.values():
            by_owner[self.placement.owner(log.topic).broker].append(log.position)
        return by_owner

    def _report_to(self, broker: int, positions: list[ReplicaPosition], now: float) -> None:
        membership = self._membership
        status = membership.status if broker == self._own else membership.statuses.get(broker)
        subscriptions = (
            [] if status and status.knows_subscriptions else list(self._log.offsets.registry.export(now))
        )
        starts = range(0, max(len(positions), len(subscriptions), 1), PER_REPORT)
        for start in starts:
            parts = positions[start : start + PER_REPORT], subscriptions[start : start + PER_REPORT]
            knowledge = membership.last_complete_epoch, membership.knows_subscriptions
            report = ReplicaReport(self.view.epoch, start == starts[-1], *knowledge, *parts)
            if broker == self._own:
                self._on_report(broker, report, now)
            elif peer := membership.need_peer(broker):
                peer.send(Kind.HOLDINGS, copies.HOLDINGS.encode(report))

    def receive(self, broker: int, incoming: Incoming, now: float) -> None:
        kind = incoming.kind
        if kind == Kind.COPY:
            self._take_copy(broker, copies.COPY.decode(incoming.body), incoming.born)
        elif kind == Kind.HELD:
            self.replication.on_acknowledged(broker, copies.PROBE.decode(incoming.body)[1])
        elif kind == Kind.PROBE:
            self._log.state.storage.when_written(partial(self._answer_probe, broker, incoming.body))
        elif kind == Kind.AMENDMENT:
            check_change(amendment := copies.AMENDMENT.decode(incoming.body))
            self._check_source(broker, amendment.topic)
            self._logs.apply(amendment)
        elif kind == Kind.HOLDINGS:
            check_report(report := copies.HOLDINGS.decode(incoming.body))
            require(all(self.owns(each.topic) for each in report.holdings), "a holding is for another owner")
            self._on_report(broker, report, now)
        elif kind == Kind.FETCH:
            theirs = copies.FETCH.decode(incoming.body).holding
            self._check_source(broker, theirs.topic)
            if theirs.topic in self._logs.by_topic:
                self.replication.transfer(self._logs.by_topic[theirs.topic], broker, theirs)
        elif kind == Kind.STATE:
            check_change(state := copies.STATE.decode(incoming.body))
            self._check_source(broker, state.topic)
            self._logs.install(state)
            if state.topic in self._fetching:
                self._open(state.topic, now)

    def advance(self, now: float) -> None:
        trying, self._to_try = self._to_try[-OPENED_AT_ONCE:], self._to_try[:-OPENED_AT_ONCE]
        for topic in trying:
            self._try_to_open(topic, now)
        self.replication.advance()

    def review(self, now: float) -> None:
        self.replication.resume_transfers()
        if self.has_begun:
            if self._give_up_on_gone_brokers():
                self._retry_pending(now)
            self._note_if_restored()
        if self._membership.last_complete_epoch == self.view.epoch and not self.replication.is_complete:
            self.replication.is_complete = True
            self._delete_replicas_before(self.view.epoch)
            self._membership.save()

    def _give_up_on_gone_brokers(self) -> bool:
        gone = {member.broker for member in self.handover.awaited if self._membership.is_gone(member)}
        self.handover.given_up |= gone
        return bool(gone)

    def _retry_pending(self, now: float) -> None:
        """Try all pending topics again. Record any loss first, so that no topic opens without its gap."""

        def is_affected(topic: str) -> bool:
            return self.owns(topic) and self.handover.recovery(topic) == Recovery.LOSSY

        if self.handover.may_have_lost:
            self._log.offsets.suspect_loss(is_affected, GapReason.COPIES_LOST, now)
        self._to_try, self.unblocked_at = list(self._pending), now

    def _note_if_restored(self) -> None:
        """Mark this member restored once all its topics are open, stored, and in sync at all followers."""
        if self._pending or self.handover.awaited or self.replication.is_transferring:
            return
        if self._restored_at_version is None:
            self._restored_at_version = self._log.state.commits.version
            self._log.state.storage.when_written(self._note_written)
        if self._is_written and self.replication.are_all_acknowledged(self._restored_at_version):
            self._membership.restored = True

    def _note_written(self, now: float) -> None:
        self._is_written = True

    def _on_report(self, broker: int, report: ReplicaReport, now: float) -> None:
        # The replicas of a broker that was given up count again in the view that it joins.
        if broker in self.handover.given_up or broker in self.handover.reported:
            return
        if self.has_begun:  # A late report counts only for the topics that were waiting for it.
            awaited = [
                each for each in report.holdings if self.handover.recovery(each.topic) == Recovery.WAIT
            ]
            report = report._replace(holdings=awaited)
        self.handover.add_report(broker, report)
        if report.knows_subscriptions and not self._are_subscriptions_current:
            self._subscriptions, self._are_subscriptions_current = {}, True
        if report.knows_subscriptions == self._are_subscriptions_current:
            self._subscriptions |= {each.key: each for each in report.enrolments}
        self._pending |= dict.fromkeys(each.topic for each in report.holdings)
        if not self.has_begun and self.handover.have_members_reported:
            self.has_begun = True
            if not self._membership.knows_subscriptions:
                records = self._subscriptions.values()
                self._log.offsets.replace_stored(records, self._core.subscriptions.remove, now)
                self._membership.knows_subscriptions = True
                self._membership.save()
        if self.has_begun and report.is_last:
            self._give_up_on_gone_brokers()
            self._retry_pending(now)
            self._note_if_restored()

    def _try_to_open(self, topic: str, now: float) -> None:
        recovery, newest = self.handover.recovery(topic), self.handover.newest(topic)
        if recovery == Recovery.WAIT or not newest or topic not in self._pending or topic in self._fetching:
            return
        own = self._logs.by_topic[topic].position if topic in self._logs.by_topic else ReplicaPosition(topic)
        if own == newest[1]:
            self._open(topic, now)
        elif peer := self._membership.need_peer(newest[0]):
            self._log.close(topic, now)
            self._fetching[topic] = newest[0]
            peer.send(Kind.FETCH, copies.FETCH.encode(Fetch(self.view.epoch, own)))

    def _open(self, topic: str, now: float) -> None:
        del self._pending[topic]
        self._fetching.pop(topic, None)
        self.unblocked_at = now
        self.replication.sync_followers(self._logs.by_topic[topic], self.handover.positions[topic])
        self._log.recovery.open(topic, now)

    def _check_source(self, broker: int, topic: str) -> None:
        source = self._fetching.get(topic, self.placement.owner(topic).broker)
        require(broker == source, "a broker speaks for a topic that is not its own")

    def _take_copy(self, broker: int, copy: copies.Copy, born: float) -> None:
        """Append a live batch, or set aside a batch of a transfer until its STATE arrives."""
        check_copy(copy)
        self._check_source(broker, copy.topic)
        head = decode_batch_head(copy.batch)
        entry = Entry(copy.start, copy.start + head.messages, copy.batch, born, copy.nice, True)
        if not copy.version and not copy.start and head.handling.is_retained_copy:
            self._logs.stage_retained(copy.topic, Batch(head, copy.batch, born, born, copy.nice))
            return
        if not copy.version:
            self._logs.stage(copy.topic, entry, head)
            return
        log = self._logs.by_topic.get(copy.topic)
        require(log and log.end == copy.start, "a COPY does not continue its log")
        self._logs.append(self._logs.by_topic[copy.topic], copy.epoch, copy.version, entry, head)

    def _answer_probe(self, broker: int, body: bytes, now: float) -> None:
        if not self.replication.is_over and (peer := self._membership.need_peer(broker)):
            peer.send(Kind.HELD, body)

    def _delete_replicas_before(self, epoch: int) -> None:
        for topic in [log.topic for log in self._logs.by_topic.values() if log.epoch < epoch]:
            self._logs.delete(topic)
