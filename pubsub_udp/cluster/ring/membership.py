"""Keeps this broker's view of the ring, and takes part in changing it.

Brokers send their view and their status over every link. A member proposes the next view when a broker comes
or goes, or when a link has failed, since records on it may be lost. Paxos among the present members decides,
so an epoch has only one view, and a minority can change nothing. Within a ring, the epoch only grows.
A member is *restored* once all replicas of its topics are in sync, and an epoch is *complete* once all are.
"""

from collections.abc import Collection
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.receipt import Then
from pubsub_udp.cluster.ring.mesh import Mesh, RingPeer
from pubsub_udp.cluster.ring.next_view import (
    HAS_NO_SEEDS,
    HAS_SEEDS,
    UNSURE,
    best_founder,
    next_view,
    wanted_members,
)
from pubsub_udp.cluster.ring.paxos import Paxos
from pubsub_udp.cluster.ring.saved_state import own_id, recall_saved, ring_facts
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import BALLOT, REDIRECT, Ballot, FounderCandidate, MemberStatus, RingMember, View

LINK_WAIT: Final = 1.0  # seconds to wait for the first link to a member
RELINK_WAIT: Final = 0.1
PROPOSAL_STAGGER: Final = 0.15  # Each further member proposes this much later.
BALLOT_WAIT: Final = 0.5
JOIN_WAIT: Final = 1.0  # seconds to wait for the present epoch to be complete
# Members call a broker that has dropped out every second, so one that restarts learns of its ring in time.
FOUNDING_WAIT: Final = 1.5


class Membership:
    def __init__(self, core: BrokerCore, mesh: Mesh, announced: tuple[str, int], on_view: Then) -> None:
        self.mesh = mesh
        self._context = context = core.context
        self._log = log = core.log
        self._on_view = on_view
        broker = own_id(log.facts, log.state.storage, context.random)
        self.own = RingMember(context.settings.name, broker, *announced, log.has_store)
        view, vote, self.last_complete_epoch, self.knows_subscriptions = recall_saved(log.facts)
        self._set_view(view)
        self.paxos = Paxos(broker, self.member_ids, vote, self)
        self.statuses: dict[int, MemberStatus] = {}  # of the brokers that there is a link to
        self.unlinked: list[int] = []  # the members that this broker reports as out of reach
        self.leaving = False
        self.restored = False
        self.wants_view = view is not None  # An owner must not go on in an epoch of its earlier run.
        self.polled_at = 0.0
        self._missing_since: dict[int, float] = {}  # members, of this view and past ones, without a link
        self._restored: set[int] = set()
        self._awaits_links = False
        self._founder = FounderCandidate(UNSURE, self.own.name, 0)
        self._abandoned = 0, 0  # a ring that has lost its majority, and its last epoch
        self._warned_rings: set[int] = set()
        self._view_at = 0.0
        self._act_at: float | None = None
        self._tries = 0

    @property
    def is_member(self) -> bool:
        return self.own.broker in self.member_ids

    @property
    def reachable(self) -> list[int]:
        return [each for each in self.member_ids if each in self.statuses or each == self.own.broker]

    @property
    def staying_peers(self) -> list[int]:
        return [each for each in self.member_ids if each in self.statuses and not self.statuses[each].leaving]

    @property
    def has_lost_majority(self) -> bool:
        """Return whether most members are gone for good. Their votes are unknown, so no view may follow."""
        return 2 * sum(map(self._is_replaced, self.members)) > len(self.members)

    @property
    def status(self) -> MemberStatus:
        ring, epoch = self.view[:2] if self.view else (0, 0)
        # Until it can say who is gone, the others would make view after view with that member in it.
        wants_view = self.wants_view and not self._awaits_links
        flags = self.leaving, wants_view, self.restored, self.knows_subscriptions
        return MemberStatus(
            self.own, ring, epoch, *flags, self.last_complete_epoch, self.unlinked, self._founder
        )

    def is_quorum(self, brokers: Collection[int]) -> bool:
        """Accept a majority, or half if the rest will never vote again, since that meets every majority."""
        rest = [member for member in self.members if member.broker not in brokers]
        if 2 * len(rest) == len(self.members):
            return bool(rest) and all(map(self._is_replaced, rest))
        return 2 * len(rest) < len(self.members)

    def is_gone(self, member: RingMember) -> bool:
        """Return whether a broker's replicas are no longer worth waiting for."""
        absence = self.polled_at - self._missing_since.get(member.broker, self.polled_at)
        dial = self.mesh.dial_of(member)
        has_died_empty = not member.has_store and dial is not None and dial.is_port_closed
        return has_died_empty or self._is_replaced(member) or absence >= self._context.settings.grace

    def need_peer(self, broker: int) -> RingPeer | None:
        """Return the peer to send to. If a member has no link, it misses a record, so ask for a new view."""
        peer = self.mesh.peers.get(broker)
        self.wants_view |= peer is None and broker in self.member_ids
        return peer

    def save(self, then: Then = lambda _: None) -> None:
        if self.view:
            facts = ring_facts(
                self.encoded_view, self.paxos.vote, self.last_complete_epoch, self.knows_subscriptions
            )
            self._log.state.storage.changes.facts |= facts
        self._log.state.storage.when_written(then)

    def send_ballot(self, broker: int, ballot: Ballot) -> None:
        if peer := self.mesh.peers.get(broker):
            peer.link.connection.send_control(Kind.BALLOT, BALLOT.encode(ballot), self.polled_at)

    def on_decided(self, view: bytes, now: float) -> None:
        self._install(REDIRECT.decode(view), now)

    def on_status(self, status: MemberStatus) -> None:
        broker = status.member.broker
        self.statuses[broker] = status
        self._missing_since.pop(broker, None)
        if not self.own.host:
            self.own = self.own._replace(host=status.seen_as)
        if self.view and status.ring == self.view.ring:
            self.last_complete_epoch = max(self.last_complete_epoch, min(status.complete, self.view.epoch))
            if status.restored and status.epoch == self.view.epoch:
                self._restored.add(broker)

    def on_unlinked(self, broker: int, now: float) -> None:
        if self.statuses.pop(broker, None):
            self._missing_since[broker] = now - LINK_WAIT + RELINK_WAIT

    def on_peer_view(self, view: View, sender: str, now: float) -> None:
        """Adopt a later view. Change rings only without topics, and only from none or from a ring of one."""
        if view.ring == self._abandoned[0] and view.epoch <= self._abandoned[1]:
            return
        own = self.view
        if own is None or view.ring != own.ring:
            is_smaller = own is None or (
                len(own.members) == 1 and (len(view.members), view.ring) > (1, own.ring)
            )
            if self._log.state.logs.by_topic or not is_smaller:
                text = "the peer %r is in another ring; only a broker that holds no topics can join one"
                self._warn_once(view.ring, text, sender)
                return
            self._forget_ring()
        self._install(view, now)

    def advance(self, now: float) -> None:
        if self.view and not self.reachable and not self._log.state.logs.by_topic and self.has_lost_majority:
            self._abandoned = self.view.ring, self.view.epoch
            self._forget_ring()
        if self.view is None:
            self._consider_founding(now)
            return
        missing = self.view.participants - self.statuses.keys() - {self.own.broker}
        self._missing_since = {broker: self._missing_since.get(broker, now) for broker in missing}
        absent = [broker for broker in self.member_ids if broker in missing]
        overdue = [broker for broker in absent if now - self._missing_since[broker] >= LINK_WAIT]
        self.unlinked = overdue if self.is_member else absent
        self._awaits_links = absent != overdue
        if self.restored:
            self._restored.add(self.own.broker)
        if self._restored.issuperset(self.member_ids):
            self.last_complete_epoch = self.view.epoch
        if self.is_member and not self._awaits_links and self.is_quorum(self.reachable):
            self._consider_change(self.view, now)
        else:
            self._act_at = None

    def _set_view(self, view: View | None) -> None:
        self.view = view
        self.encoded_view = REDIRECT.encode(view) if view else b""
        self.members = view.members if view else ()
        self.member_ids = [member.broker for member in self.members]

    def _install(self, view: View, now: float) -> None:
        if self.view and (view.ring != self.view.ring or view.epoch <= self.view.epoch):
            return
        self._set_view(view)
        self.paxos = Paxos(self.own.broker, self.member_ids, Ballot(view.epoch, 0, 0, 0), self)
        self.knows_subscriptions &= self.is_member
        self.restored = self.wants_view = False
        self._restored, self.unlinked, self._view_at, self._act_at, self._tries = set(), [], now, None, 0
        self._context.logger.info("ring epoch %d: %s", view.epoch, ", ".join(m.name for m in view.members))
        if view.copies != self._context.settings.copies:
            self._warn_once(
                view.ring, "the ring keeps %d copies, as its first broker was told to", view.copies
            )
        self._on_view(now)

    def _forget_ring(self) -> None:
        self._set_view(None)
        self.last_complete_epoch, self.knows_subscriptions, self._act_at = 0, False, None

    def _warn_once(self, ring: int, text: str, detail: object) -> None:
        if ring not in self._warned_rings:
            self._warned_rings.add(ring)
            self._context.logger.warning(text, detail)

    def _is_replaced(self, member: RingMember) -> bool:
        """Return whether another broker has the member's name and address, so that it is gone for good."""
        others = (self.own, *(each.member for each in self.statuses.values()))
        return any(
            each.broker != member.broker
            and (each.name, each.host, each.port) == (member.name, member.host, member.port)
            for each in others
        )

    def _consider_founding(self, now: float) -> None:
        seeds, statuses = self.mesh.seeds, self.statuses.values()
        rank = HAS_SEEDS if all(dial.link in self.mesh.broker_of for dial in seeds) else UNSURE
        own = FounderCandidate(rank if seeds else HAS_NO_SEEDS, self.own.name, 0)
        self._founder = best_founder(own, (each.founder for each in statuses))
        if self._founder != own or own.rank == UNSURE or any(each.ring for each in statuses):
            self._act_at = None
        elif self._act_at is None:
            self._act_at = now + FOUNDING_WAIT
        elif now >= self._act_at:
            self.knows_subscriptions = True
            ring = self._context.random.getrandbits(64) or 1
            self._install(View(ring, 1, self._context.settings.copies, [self.own]), now)

    def _consider_change(self, view: View, now: float) -> None:
        statuses = self.statuses | {self.own.broker: self.status}
        may_grow = self.last_complete_epoch == view.epoch or now - self._view_at >= JOIN_WAIT
        members = wanted_members(view, statuses, may_grow)
        is_broken = any(
            statuses[each].wants_view and statuses[each].epoch == view.epoch for each in self.reachable
        )
        if members == list(view.members) and not is_broken:
            self._act_at = None
            return
        if self._act_at is None:
            self._act_at = now + PROPOSAL_STAGGER * self.reachable.index(self.own.broker)
        if now >= self._act_at:
            self._tries += 1  # The wait grows, or on slow links proposers would preempt each other for ever.
            self._act_at = now + BALLOT_WAIT * min(self._tries, 10) * self._context.random.uniform(1, 2)
            self.paxos.propose(REDIRECT.encode(next_view(view, members, self.last_complete_epoch)), now)
