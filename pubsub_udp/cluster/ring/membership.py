"""One broker's view of the ring, and its part in changing it."""

from collections.abc import Callable, Collection
from random import Random
from typing import Final, NamedTuple, Protocol

from pubsub_udp.cluster.ring.founding import FOUNDING_WAIT, UNSURE, best_claim
from pubsub_udp.cluster.ring.next_view import next_view, wanted_members
from pubsub_udp.cluster.ring.paxos import Paxos
from pubsub_udp.wire.ring import REDIRECT, Ballot, FounderCandidate, MemberStatus, RingMember, View

LINK_WAIT: Final = 1.0  # for a member that there has been no link to yet
RELINK_WAIT: Final = 0.1
TURN: Final = 0.15  # how much later each further member proposes
BALLOT_WAIT: Final = 0.5
JOIN_WAIT: Final = 1.0  # for the copies of the view before


class Saved(NamedTuple):
    """What a broker with a store has to remember."""

    view: View | None = None
    vote: Ballot = Ballot(0, 0, 0, 0)
    complete: int = 0
    knows_subscriptions: bool = False


class Host(Protocol):
    def send_ballot(self, broker: int, ballot: Ballot) -> None: ...

    def save(self, then: Callable[[float], None]) -> None: ...

    def on_view(self, now: float) -> None: ...


class Membership:
    def __init__(self, own: RingMember, copies: int, saved: Saved, host: Host, random: Random) -> None:
        self.own = own
        self.view = saved.view
        self.complete = saved.complete
        self.knows_subscriptions = saved.knows_subscriptions
        self.peers: dict[int, MemberStatus] = {}  # those that there is a link to
        self.leaving = False
        self.restored = False
        self.wants_view = saved.view is not None  # an owner must not go on in an epoch of its earlier run
        self.founding_rank = UNSURE
        self.missing_since: dict[int, float] = {}  # members, of this view and past ones, without a link
        self.send_ballot = host.send_ballot
        self.save = host.save
        self._copies = copies
        self._host = host
        self._random = random
        self._ballots = Paxos(own.broker, self.member_ids, saved.vote, self)
        self._restored: set[int] = set()
        self._unlinked: list[int] = []
        self._awaits_links = False
        self._claim = FounderCandidate(UNSURE, own.name, 0)
        self._view_at = 0.0
        self._act_at: float | None = None
        self._tries = 0

    @property
    def member_ids(self) -> list[int]:
        return [member.broker for member in self.view.members] if self.view else []

    @property
    def is_member(self) -> bool:
        return self.own.broker in self.member_ids

    @property
    def reachable(self) -> list[int]:
        return [each for each in self.member_ids if each in self.peers or each == self.own.broker]

    @property
    def is_doomed(self) -> bool:
        """Most members are gone for good. Nobody can know what they decided, so no view may follow."""
        members = self.view.members if self.view else ()
        return 2 * sum(map(self.has_successor, members)) > len(members)

    @property
    def saved(self) -> Saved:
        return Saved(self.view, self._ballots.vote, self.complete, self.knows_subscriptions)

    @property
    def standing(self) -> MemberStatus:
        ring, epoch = self.view[:2] if self.view else (0, 0)
        # Until it can say who is gone, the others would make view after view with that member in it.
        wants_view = self.wants_view and not self._awaits_links
        flags = self.leaving, wants_view, self.restored, self.knows_subscriptions
        return MemberStatus(self.own, ring, epoch, *flags, self.complete, self._unlinked, self._claim)

    def has_successor(self, member: RingMember) -> bool:
        """Another broker has its name and address, so it is gone for good."""
        others = (self.own, *(each.member for each in self.peers.values()))
        return any(
            each.broker != member.broker
            and (each.name, each.host, each.port) == (member.name, member.host, member.port)
            for each in others
        )

    def is_quorum(self, brokers: Collection[int]) -> bool:
        """Half will do if the rest will never vote again, since it still meets every majority."""
        members = self.view.members if self.view else ()
        rest = [member for member in members if member.broker not in brokers]
        if 2 * len(rest) == len(members):
            return bool(rest) and all(map(self.has_successor, rest))
        return 2 * len(rest) < len(members)

    def on_standing(self, standing: MemberStatus) -> None:
        broker = standing.member.broker
        self.peers[broker] = standing
        self.missing_since.pop(broker, None)
        if not self.own.host:
            self.own = self.own._replace(host=standing.seen_as)
        if self.view and standing.ring == self.view.ring:
            self.complete = max(self.complete, min(standing.complete, self.view.epoch))
            if standing.restored and standing.epoch == self.view.epoch:
                self._restored.add(broker)

    def on_unlinked(self, broker: int, now: float) -> None:
        if self.peers.pop(broker, None):
            self.missing_since[broker] = now - LINK_WAIT + RELINK_WAIT

    def on_ballot(self, sender: int, ballot: Ballot, now: float) -> None:
        self._ballots.receive(sender, ballot, now)

    def on_decided(self, view: bytes, now: float) -> None:
        self.learn(REDIRECT.decode(view), now)

    def learn(self, view: View, now: float) -> None:
        if self.view and (view.ring != self.view.ring or view.epoch <= self.view.epoch):
            return
        self.view, self._view_at = view, now
        self._ballots = Paxos(self.own.broker, self.member_ids, Ballot(view.epoch, 0, 0, 0), self)
        self.knows_subscriptions &= self.is_member
        self.restored = self.wants_view = False
        self._restored, self._unlinked, self._act_at, self._tries = set(), [], None, 0
        self._host.on_view(now)

    def abandon_ring(self) -> None:
        """For a broker that has nothing in it."""
        self.view, self.complete, self.knows_subscriptions, self._act_at = None, 0, False, None

    def advance(self, now: float) -> None:
        if self.view is None:
            self._consider_founding(now)
            return
        known = self.view.participants
        missing = known - self.peers.keys() - {self.own.broker}
        self.missing_since = {broker: self.missing_since.get(broker, now) for broker in missing}
        absent = [broker for broker in self.member_ids if broker in missing]
        overdue = [broker for broker in absent if now - self.missing_since[broker] >= LINK_WAIT]
        self._unlinked = overdue if self.is_member else absent
        self._awaits_links = absent != overdue
        if self.restored:
            self._restored.add(self.own.broker)
        if self._restored.issuperset(self.member_ids):
            self.complete = self.view.epoch
        if self.is_member and not self._awaits_links and self.is_quorum(self.reachable):
            self._consider_change(self.view, now)
        else:
            self._act_at = None

    def _consider_founding(self, now: float) -> None:
        own = FounderCandidate(self.founding_rank, self.own.name, 0)
        self._claim = best_claim(own, (each.founder for each in self.peers.values()))
        if self._claim != own or own.rank == UNSURE or any(each.ring for each in self.peers.values()):
            self._act_at = None
        elif self._act_at is None:
            self._act_at = now + FOUNDING_WAIT
        elif now >= self._act_at:
            self.knows_subscriptions = True
            self.learn(View(self._random.getrandbits(64) or 1, 1, self._copies, [self.own]), now)

    def _consider_change(self, view: View, now: float) -> None:
        standings = self.peers | {self.own.broker: self.standing}
        may_grow = self.complete == view.epoch or now - self._view_at >= JOIN_WAIT
        members = wanted_members(view, standings, may_grow)
        is_broken = any(
            standings[each].wants_view and standings[each].epoch == view.epoch for each in self.reachable
        )
        if members == list(view.members) and not is_broken:
            self._act_at = None
            return
        if self._act_at is None:
            self._act_at = now + TURN * self.reachable.index(self.own.broker)
        if now >= self._act_at:
            self._tries += 1  # the wait grows, or on slow links proposers would cut each other short for ever
            self._act_at = now + BALLOT_WAIT * min(self._tries, 10) * self._random.uniform(1, 2)
            self._ballots.propose(REDIRECT.encode(next_view(view, members, self.complete)), now)
