"""A broker's dealings with the other members: carries the membership's messages, and starts each epoch."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.cluster.links.link import Link
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.ring import founding
from pubsub_udp.cluster.ring.availability import trouble_of
from pubsub_udp.cluster.ring.capacity import Capacities
from pubsub_udp.cluster.ring.checks import check_ballot, require
from pubsub_udp.cluster.ring.epoch_state import EpochState
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.cluster.ring.mesh import Mesh, RingPeer
from pubsub_udp.cluster.ring.saved_state import own_id, recall_saved, remember
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.node import Address
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire import ring
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind
from pubsub_udp.wire.ring import Ballot, RingMember, View

TICK: Final = 0.1
_OF_AN_EPOCH: Final = frozenset(
    {Kind.HOLDINGS, Kind.FETCH, Kind.COPY, Kind.AMENDMENT, Kind.STATE, Kind.PROBE, Kind.HELD}
)


class ViewCoordinator:
    def __init__(
        self,
        core: BrokerCore,
        links: LinkManager,
        address: Address,
        announced: tuple[str, int],
        on_view: Callable[[EpochState | None, float], None],
    ) -> None:
        """`on_view` gets the tenure that has ended."""
        settings, journal, facts, random = (
            core.context.settings,
            core.log,
            core.log.facts,
            core.context.random,
        )
        self._core = core
        broker = own_id(facts, journal.state.disk, random)
        own = RingMember(settings.name, broker, *announced, journal.has_store)
        self.membership = Membership(own, settings.copies, recall_saved(facts), self, random)
        self.capacities = Capacities(journal, self.membership)
        self.mesh = Mesh(links, address, settings.grace, self._greet)
        self.epoch_state: EpochState | None = None
        self.copied: Counter[str] = Counter()  # messages, by peer
        self._settings = settings
        self._links = links
        self._journal = journal
        self._on_view = on_view
        self._view = ring.REDIRECT.encode(self.membership.view) if self.membership.view else b""
        self._is_stopping = False
        self._warned_of: str | None = None
        self._abandoned = 0, 0  # a doomed ring, and its last epoch
        self._has_news = True
        self._obstacle: str | None = "the broker has not joined a ring yet"
        self._strangers: set[int] = set()
        self._tick_at = 0.0
        self._now = 0.0

    @property
    def has_work(self) -> bool:
        return self._has_news or (self.epoch_state is not None and self.epoch_state.has_work)

    @property
    def has_left(self) -> bool:
        """Whether the others have all its topics, or it is no use to wait for that."""
        membership, view = self.membership, self.membership.view
        heirs = [
            each
            for each in membership.member_ids
            if each in membership.peers and not membership.peers[each].leaving
        ]
        if view is None or not heirs or not membership.is_quorum(membership.reachable):
            return True
        return not membership.is_member and membership.complete == view.epoch

    def obstacle(self) -> str | None:
        """To all that a client may ask."""
        return self._obstacle

    def leave(self) -> None:
        self._is_stopping = self._has_news = True

    def deadline(self) -> float:
        return self._tick_at

    def advance(self, now: float) -> None:
        self._now = now
        is_tick = now >= self._tick_at
        if is_tick:
            self._tick_at = now + TICK
            self._links.review(now)
        if self.epoch_state:
            self.epoch_state.advance(now)
            if is_tick:
                self.epoch_state.review(now)
        self.capacities.tell(self.mesh.fellows.values())
        if is_tick or self._has_news:
            self._has_news = False
            self._advance_membership(now)

    # The membership, as its `Host`.

    def send_ballot(self, broker: int, ballot: Ballot) -> None:
        if fellow := self.mesh.fellows.get(broker):
            fellow.link.connection.send_control(Kind.BALLOT, ring.BALLOT.encode(ballot), self._now)

    def save(self, then: Callable[[float], None]) -> None:
        remember(self.membership.saved, self._journal.state.disk)
        self._journal.state.disk.when_written(then)

    def on_view(self, now: float) -> None:
        view, journal, before = self.membership.view, self._journal, self.epoch_state
        assert view
        if before:
            before.replication.is_over = True
        self._view, self._has_news, self._obstacle = ring.REDIRECT.encode(view), True, "the ring is changing"
        epoch_state = self.epoch_state = EpochState(
            view,
            self.membership,
            self._core,
            self._fellow,
            self._is_written_off,
            self.copied,
            self.capacities.reports,
        )
        journal.suspend(now)
        journal.state.commits.copies = epoch_state.replication
        for topic in [
            each
            for each in journal.state.owned
            if not epoch_state.owns(each) or journal.state.logs.by_topic.peek(each).epoch < view.floor
        ]:
            journal.close(topic, now)
        for topic in [log.topic for log in journal.state.logs.by_topic.values() if log.epoch < view.floor]:
            journal.state.logs.delete(topic)
        for fellow in self.mesh.fellows.values():
            fellow.send(Kind.REDIRECT, self._view)  # ahead of the records that depend on it
        self.save(lambda now: epoch_state.report(now) if epoch_state is self.epoch_state else None)
        self._links.log.info("ring epoch %d: %s", view.epoch, ", ".join(each.name for each in view.members))
        if view.copies != self._settings.copies and view.ring not in self._strangers:
            self._strangers.add(view.ring)
            self._links.log.warning("the ring keeps %d copies, as its first broker was told to", view.copies)
        self._on_view(before, now)

    # The links, as `LinkOwner`.

    def is_name_taken(self, name: str, broker: int, now: float) -> bool:
        return name == self._settings.name or any(
            link.name == name and link.broker != broker for link in self._links.up
        )

    def on_link_up(self, link: Link, now: float) -> None:
        self._has_news = True

    def on_link_down(self, link: Link, now: float) -> None:
        self._has_news = True
        if (broker := self.mesh.remove(link)) is None:
            return
        if broker in self.membership.member_ids or (self.epoch_state and self.epoch_state.depends_on(broker)):
            self.membership.wants_view = True
        if broker not in self.mesh.fellows:
            self.membership.on_unlinked(broker, now)
            self.capacities.on_report(broker, None)

    def on_record(self, link: Link, incoming: Incoming, now: float) -> None:
        kind, broker, membership = incoming.kind, self.mesh.broker_of.get(link), self.membership
        if link.connection.closing:
            return
        if kind == Kind.REDIRECT:
            if incoming.body != self._view:
                self._on_redirect(ring.decode_view(incoming.body), link, now)
        elif kind == Kind.STANDING:
            self._on_standing(ring.STANDING.decode(incoming.body), link, incoming.channel == CONTROL_CHANNEL)
        elif kind == Kind.BALLOT and broker is not None:
            check_ballot(ballot := ring.BALLOT.decode(incoming.body), membership.view)
            membership.on_ballot(broker, ballot, now)
        elif kind == Kind.CAPACITY and broker is not None:
            self.capacities.on_report(broker, ring.CAPACITY.decode(incoming.body))
        elif (
            kind in _OF_AN_EPOCH
            and self.epoch_state
            and ring.epoch_of(incoming.body) == self.epoch_state.view.epoch
        ):
            if broker is None:
                raise MalformedPacket("a broker sent copies before it said who it is")
            self.epoch_state.receive(broker, incoming, now)

    def _greet(self, fellow: RingPeer) -> None:
        """The channel of the copies may overtake the control channel, so it says for itself who we are."""
        if self._view:
            fellow.send(Kind.REDIRECT, self._view)
        fellow.send(Kind.STANDING, ring.STANDING.encode(self.membership.standing))
        self.capacities.greet(fellow)
        if self.epoch_state:
            self.epoch_state.on_linked(fellow.broker, self._now)

    def _on_standing(self, standing: ring.MemberStatus, link: Link, is_latest: bool) -> None:
        view, self._has_news, member = self.membership.view, True, standing.member
        is_same = member.name == link.name and self.mesh.broker_of.get(link, member.broker) == member.broker
        require(is_same, "a broker has changed its identity")
        if standing.member.broker != self.membership.own.broker and not (
            view and standing.ring not in (0, view.ring)
        ):
            self.mesh.introduce(link, standing.member.broker)
            if is_latest:
                self.membership.on_standing(standing)

    def _on_redirect(self, view: View, link: Link, now: float) -> None:
        if view.ring == self._abandoned[0] and view.epoch <= self._abandoned[1]:
            return
        own, logs = self.membership.view, self._journal.state.logs.by_topic
        if own is None or view.ring != own.ring:
            is_smaller = own is None or (
                len(own.members) == 1 and (len(view.members), view.ring) > (1, own.ring)
            )
            if logs or not is_smaller:
                if view.ring not in self._strangers:
                    self._strangers.add(view.ring)
                    self._links.log.warning(
                        "the peer %r is in another ring; only a broker that holds no topics can join one",
                        link.name,
                    )
                return
            self.membership.abandon_ring()
        self.membership.learn(view, now)

    def _advance_membership(self, now: float) -> None:
        membership, seeds = self.membership, self.mesh.seeds
        had_shortfall, lacks_room = self.capacities.shortfall is not None, self.capacities.must_stay_out(now)
        membership.leaving = self._is_stopping or lacks_room or self._journal.state.disk.problem is not None
        if self.capacities.shortfall and not had_shortfall:
            self._links.log.warning("the broker stays out of the ring for now: %s", self.capacities.shortfall)
        if not seeds:
            membership.founding_rank = founding.NAMES_NO_PEER
        else:
            is_sure = all(dial.link in self.mesh.broker_of for dial in seeds)
            membership.founding_rank = founding.NAMES_PEERS if is_sure else founding.UNSURE
        if (
            membership.view
            and not membership.reachable
            and not self._journal.state.logs.by_topic
            and membership.is_doomed
        ):
            self._abandon(membership.view)
        membership.advance(now)
        view = membership.view
        if view and not self._links.is_closing:
            self.mesh.call([each for each in view.members if each.name != membership.own.name], now)
        self.mesh.tell(membership.standing, self._view, now)
        self._review_obstacle(now)

    def _review_obstacle(self, now: float) -> None:
        membership, before = self.membership, self._obstacle
        has_begun = self.epoch_state is not None and self.epoch_state.has_begun
        self._obstacle = trouble_of(membership) or (None if has_begun else "the ring is changing")
        if self.capacities.shortfall and not membership.is_member:
            self._obstacle = f"{self._obstacle}; {self.capacities.shortfall}"
        if self._obstacle and not before:  # so that those who are already waiting learn why
            self._journal.state.commits.fail_receipts(now)
        is_cut_off = bool(membership.standing.unlinked) and not membership.is_quorum(membership.reachable)
        if (
            is_cut_off
            and membership.is_member
            and not self._is_stopping
            and self._obstacle != self._warned_of
        ):
            self._links.log.warning("%s", self._obstacle)
        self._warned_of = self._obstacle if is_cut_off else None

    def _abandon(self, view: View) -> None:
        self._abandoned, self._view, self.epoch_state = (view.ring, view.epoch), b"", None
        self.membership.abandon_ring()

    def _fellow(self, broker: int) -> RingPeer | None:
        fellow = self.mesh.fellows.get(broker)
        self.membership.wants_view |= fellow is None and broker in self.membership.member_ids
        return fellow

    def _is_written_off(self, member: RingMember) -> bool:
        """Whether its copies are no longer worth waiting for."""
        since = self.membership.missing_since.get(member.broker, self._now)
        is_dead = not member.has_store and self.mesh.is_port_closed(member)
        return is_dead or self.membership.has_successor(member) or self._now - since >= self._settings.grace
