"""What a broker does in one epoch: reports its copies, takes over its topics, and holds those of others."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.log.storage import Entry
from pubsub_udp.cluster.ring.checks import check_change, check_copy, check_holdings, require
from pubsub_udp.cluster.ring.handover import Handover, Verdict
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.cluster.ring.mesh import RingPeer
from pubsub_udp.cluster.ring.placement import Placement
from pubsub_udp.cluster.ring.replication import Replication
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire import copies
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import GapReason
from pubsub_udp.wire.copies import Fetch, ReplicaPosition, ReplicaReport, SubscriptionRecord
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import Capacity, RingMember, View

PER_REPORT: Final = 1000
OPENED_AT_ONCE: Final = 500


class EpochState:
    def __init__(
        self,
        view: View,
        membership: Membership,
        core: BrokerCore,
        fellow: Callable[[int], RingPeer | None],
        is_written_off: Callable[[RingMember], bool],
        copied: Counter[str],
        capacities: Mapping[int, Capacity],
    ) -> None:
        self.view, self._core, journal = view, core, core.log
        self.placement = Placement(view.members, view.copies)
        self.handover = Handover(view)
        self.replication = Replication(
            view.epoch, membership.own.broker, self.placement, journal, fellow, copied, capacities
        )
        self.has_begun = False  # whether all members have reported
        self.unblocked_at = 0.0  # when it last took up a topic that clients may have been waiting for
        self._own = membership.own.broker
        self._membership = membership
        self._journal = journal
        self._logs = journal.state.logs
        self._fellow = fellow
        self._is_written_off = is_written_off
        self._pending: dict[str, None] = {}  # topics that have copies, and are not open yet
        self._to_try: list[str] = []
        self._fetching: dict[str, int] = {}  # by topic: from which broker
        self._enrolments: dict[bool, dict[int, SubscriptionRecord]] = {
            True: {},
            False: {},
        }  # by whether they are sure
        self._has_sure_enrolments = False
        self._restored_at_version: int | None = None
        self._is_written = False
        self._has_reported = False

    @property
    def has_work(self) -> bool:
        return bool(self._to_try) or self.replication.has_work

    def owns(self, key: str) -> bool:
        return self.placement.owner(key).broker == self._own

    def obstacle(self, topic: str | None) -> str | None:
        """For one of our topics, or for all of them."""
        if not self.has_begun:
            return "the ring is changing"
        if topic in self._journal.state.owned and topic not in self._pending:
            return None
        verdict = self.handover.verdict_on_all() if topic is None else self.handover.verdict(topic)
        if verdict == Verdict.WAIT:
            names = ", ".join(sorted({member.name for member in self.handover.awaited}))
            return f"most copies of the topic are on brokers that are cut off: {names}"
        is_pending = self._pending if topic is None else topic in self._pending
        if is_pending and self._journal.state.disk.room.left < 0:
            return "the ring is handing topics over to a member whose disk is nearly full; make room there"
        return "the ring is handing topics over" if is_pending else None

    def depends_on(self, broker: int) -> bool:
        """Whether a topic that is not open yet may have to come from it."""
        return any(broker in self.handover.holdings[topic] for topic in self._pending)

    def report(self, now: float) -> None:
        """Once this epoch is on disk, so that not even a restart lets an earlier owner go on."""
        self._has_reported = True
        by_owner: dict[int, list[ReplicaPosition]] = {member.broker: [] for member in self.view.members}
        for log in self._logs.by_topic.values():
            by_owner[self.placement.owner(log.topic).broker].append(log.holding)
        for broker, holdings in by_owner.items():
            self._report_to(broker, holdings, now)

    def on_linked(self, broker: int, now: float) -> None:
        """A former member's links bring no new view, so it makes up for a report that it could not send."""
        if self._has_reported and not self._membership.is_member and broker in self._membership.member_ids:
            logs = self._logs.by_topic.values()
            self._report_to(
                broker, [log.holding for log in logs if self.placement.owner(log.topic).broker == broker], now
            )

    def _report_to(self, broker: int, holdings: list[ReplicaPosition], now: float) -> None:
        membership = self._membership
        standing = membership.standing if broker == self._own else membership.peers.get(broker)
        is_ignorant = standing is None or not standing.knows_subscriptions
        enrolments = self._journal.offsets.to_pass_on(now) if is_ignorant else []
        starts = range(0, max(len(holdings), len(enrolments), 1), PER_REPORT)
        for start in starts:
            parts = holdings[start : start + PER_REPORT], enrolments[start : start + PER_REPORT]
            knowledge = membership.complete, membership.knows_subscriptions
            report = ReplicaReport(self.view.epoch, start == starts[-1], *knowledge, *parts)
            if broker == self._own:
                self._hear(broker, report, now)
            elif fellow := self._fellow(broker):
                fellow.send(Kind.HOLDINGS, copies.HOLDINGS.encode(report))

    def receive(self, broker: int, incoming: Incoming, now: float) -> None:
        kind = incoming.kind
        if kind == Kind.COPY:
            self._take_copy(broker, copies.COPY.decode(incoming.body), incoming.born)
        elif kind == Kind.HELD:
            self.replication.on_held(broker, copies.PROBE.decode(incoming.body)[1])
        elif kind == Kind.PROBE:
            self._journal.state.disk.when_written(partial(self._answer_probe, broker, incoming.body))
        elif kind == Kind.AMENDMENT:
            check_change(amendment := copies.AMENDMENT.decode(incoming.body))
            self._check_source(broker, amendment.topic)
            self._logs.amend(amendment)
        elif kind == Kind.HOLDINGS:
            check_holdings(report := copies.HOLDINGS.decode(incoming.body))
            require(all(self.owns(each.topic) for each in report.holdings), "a holding is for another owner")
            self._hear(broker, report, now)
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
            self._try(topic, now)
        self.replication.advance()

    def review(self, now: float) -> None:
        self.replication.resume_transfers()
        if self.has_begun:
            if self._write_off():
                self._reconsider(now)
            self._note_if_restored()
        self._clear_out()

    def _write_off(self) -> bool:
        gone = {member.broker for member in self.handover.awaited if self._is_written_off(member)}
        self.handover.written_off |= gone
        return bool(gone)

    def _reconsider(self, now: float) -> None:
        """Whenever verdicts may have changed, so that no topic goes on before its loss is told."""

        def is_affected(topic: str) -> bool:
            return self.owns(topic) and self.handover.verdict(topic) == Verdict.LOSSY

        if self.handover.may_have_lost:
            self._journal.offsets.suspect_loss(is_affected, GapReason.COPIES_LOST, now)
        self._to_try, self.unblocked_at = list(self._pending), now

    def _note_if_restored(self) -> None:
        if self._pending or self.handover.awaited or self.replication.is_transferring:
            return
        if self._restored_at_version is None:
            self._restored_at_version = self._journal.state.commits.version
            self._journal.state.disk.when_written(self._note_written)
        if self._is_written and self.replication.have_all_held(self._restored_at_version):
            self._membership.restored = True

    def _note_written(self, now: float) -> None:
        self._is_written = True

    def _hear(self, broker: int, report: ReplicaReport, now: float) -> None:
        # The copies of one that was written off count again in the view that it joins.
        if broker in self.handover.written_off or broker in self.handover.heard:
            return
        if self.has_begun:  # a late report counts only for what was waiting for it
            awaited = [each for each in report.holdings if self.handover.verdict(each.topic) == Verdict.WAIT]
            report = report._replace(holdings=awaited)
        self.handover.hear(broker, report)
        self._enrolments[report.knows_subscriptions] |= {each.key: each for each in report.enrolments}
        self._has_sure_enrolments |= report.knows_subscriptions
        self._pending |= dict.fromkeys(each.topic for each in report.holdings)
        if not self.has_begun and self.handover.has_heard_members:
            self.has_begun = True
            if not self._membership.knows_subscriptions:
                self._journal.offsets.replace_stored(
                    self._enrolments[self._has_sure_enrolments].values(), self._core.subscriptions.remove, now
                )
                self._membership.knows_subscriptions = True
                self._membership.save(lambda _: None)
        if self.has_begun and report.is_last:
            self._write_off()
            self._reconsider(now)
            self._note_if_restored()

    def _try(self, topic: str, now: float) -> None:
        verdict, best = self.handover.verdict(topic), self.handover.best(topic)
        if verdict == Verdict.WAIT or best is None or topic not in self._pending or topic in self._fetching:
            return
        own = self._logs.by_topic[topic].holding if topic in self._logs.by_topic else ReplicaPosition(topic)
        if own == best[1]:
            self._open(topic, now)
        elif fellow := self._fellow(best[0]):
            self._journal.close(topic, now)
            self._fetching[topic] = best[0]
            fellow.send(Kind.FETCH, copies.FETCH.encode(Fetch(self.view.epoch, own)))

    def _open(self, topic: str, now: float) -> None:
        del self._pending[topic]
        self._fetching.pop(topic, None)
        self.unblocked_at = now
        self.replication.bring_up(self._logs.by_topic[topic], self.handover.holdings[topic])
        self._journal.opener.open(topic, now)

    def _check_source(self, broker: int, topic: str) -> None:
        source = self._fetching.get(topic, self.placement.owner(topic).broker)
        require(broker == source, "a broker speaks for a topic that is not its own")

    def _take_copy(self, broker: int, copy: copies.Copy, born: float) -> None:
        check_copy(copy)
        self._check_source(broker, copy.topic)
        head = decode_batch_head(copy.batch)
        entry = Entry(copy.start, copy.start + head.messages, copy.batch, born, copy.nice, True)
        if not copy.version:
            self._logs.stage(copy.topic, entry)
            return
        log = self._logs.by_topic.get(copy.topic)
        require(log and log.end == copy.start, "a COPY does not continue its log")
        self._logs.append(self._logs.by_topic[copy.topic], copy.epoch, copy.version, entry, head)

    def _answer_probe(self, broker: int, body: bytes, now: float) -> None:
        if not self.replication.is_over and (fellow := self._fellow(broker)):
            fellow.send(Kind.HELD, body)

    def _clear_out(self) -> None:
        """Once every topic has all its copies in this epoch, the older ones are of no use."""
        if self._membership.complete == self.view.epoch and not self.replication.is_complete:
            self.replication.is_complete = True
            for topic in [log.topic for log in self._logs.by_topic.values() if log.epoch < self.view.epoch]:
                self._logs.delete(topic)
            self._membership.save(lambda _: None)
