"""Builds the parts of the ring, and passes them the calls of the node, the core and the links."""

from collections.abc import Collection
from typing import Any, Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.cluster.links.link import Link
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.ring.availability import CHANGING, NOT_JOINED, membership_problem
from pubsub_udp.cluster.ring.capacity import Capacities
from pubsub_udp.cluster.ring.checks import check_ballot, require
from pubsub_udp.cluster.ring.clients import RingClients
from pubsub_udp.cluster.ring.epoch_state import EPOCH_KINDS, EpochState
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.cluster.ring.mesh import Mesh, RingPeer
from pubsub_udp.cluster.ring.status import peer_rows, ring_row
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.transport.backoff import WAIT_WITHIN_GRACE
from pubsub_udp.transport.node import NEVER, Address
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.handshake import Capability
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind
from pubsub_udp.wire.ring import BALLOT, CAPACITY, STANDING, MemberStatus, decode_view, epoch_of

LACKS_SESSIONS: Final = "the ring holds MQTT sessions, which an older release cannot keep; upgrade it"
LACKS_GROUPS: Final = "the ring has groups or manual acknowledgement, which that release lacks; upgrade it"
TICK: Final = 0.1
# Clients reach a new owner within this time, since one that was refused asks again after 0.5 s.
RETURN_WAIT: Final = 0.75
# After a restart, a client's next call or heartbeat may be a whole retry interval away.
RETURN_WAIT_AFTER_START: Final = RETURN_WAIT + WAIT_WITHIN_GRACE


def _is_older(link: Link) -> bool:
    """Return whether the peer would refuse a report that names a session's topic."""
    return not link.connection.parameters.capabilities & Capability.RETAINED


class RingCluster:
    def __init__(
        self, core: BrokerCore, links: LinkManager, address: Address, announced: tuple[str, int]
    ) -> None:
        self.mesh = Mesh(links, address, core.context.settings.grace, self._on_peer)
        self.membership = Membership(core, self.mesh, announced, self._start_epoch)
        self.capacities = Capacities(core.log, self.membership)
        self.epoch_state: EpochState | None = None
        self._clients = RingClients(core, self.membership)
        self._core = core
        self._links = links
        self._problem: str | None = NOT_JOINED  # why all requests are refused
        self._warned_of: str | None = None
        self._has_restarted = self.membership.view is not None
        self._has_news = True  # The membership has to advance before the next tick.
        self._is_stopping = False
        self._started_at = NEVER
        self._tick_at = 0.0
        self._has_older_peer = False
        links.owner = core.context.placement = self
        core.context.events = self._clients
        core.status_sources.append(self._add_status)

    @property
    def epoch(self) -> int:
        return self.epoch_state.view.epoch if self.epoch_state else 0

    @property
    def has_work(self) -> bool:
        return self._has_news or (self.epoch_state is not None and self.epoch_state.has_work)

    @property
    def is_linked(self) -> bool:
        is_unanswered = any(dial.problem for dial in self.mesh.seeds) and not self._links.up
        return is_unanswered or self._problem is None

    @property
    def is_drained(self) -> bool:
        """Return whether the others have all this broker's topics, or it is no use to wait for that."""
        membership, view = self.membership, self.membership.view
        if view is None or not membership.staying_peers or not membership.is_quorum(membership.reachable):
            return True
        return not membership.is_member and membership.last_complete_epoch == view.epoch

    def is_whole(self, names: Collection[str]) -> bool:
        """Return whether the ring consists of these brokers, and all replicas are in sync."""
        membership = self.membership
        if (
            self.unavailable_reason(None)
            or membership.last_complete_epoch != self.epoch
            or membership.wants_view
        ):
            return False
        has_all = {member.name for member in membership.members} == set(names)
        return has_all and len(membership.reachable) == len(names)

    def leave(self) -> None:
        self._is_stopping = self._has_news = True

    def announce(self, host: str, port: int) -> None:
        """Set the address at which others reach this member. They learn of a change in the next view."""
        self.membership.own = self.membership.own._replace(host=host or self.membership.own.host, port=port)

    def deadline(self) -> float:
        return self._tick_at

    def review(self, now: float) -> None:
        """Do nothing, since `advance` keeps a shorter interval of its own."""

    def advance(self, now: float) -> None:
        self.membership.polled_at, self._started_at = now, min(self._started_at, now)
        if is_tick := now >= self._tick_at:
            self._tick_at = now + TICK
            self._links.review(now)
        if self.epoch_state:
            self.epoch_state.advance(now)
            if is_tick:
                self.epoch_state.review(now)
        self.capacities.broadcast()
        if is_tick or self._has_news:
            self._has_news = False
            self._advance_membership(now)
            self._review_problem(now)
        self._clients.advance(now)

    # These methods are the core's `Placement`.

    @property
    def awaits_clients(self) -> bool:
        state, now = self.epoch_state, self.membership.polled_at
        if self._has_restarted and now - self._started_at < RETURN_WAIT_AFTER_START:
            return True
        return state is None or not state.has_begun or now - state.unblocked_at < RETURN_WAIT

    def owns(self, key: str) -> bool:
        return self.epoch_state is not None and self.epoch_state.owns(key)

    def unavailable_reason(self, topic: str | None) -> str | None:
        if self._has_older_peer and topic and topic.startswith(SESSION_PREFIX):
            return "a member of the ring is of an older release, without MQTT sessions; upgrade it"
        return self._problem or (self.epoch_state.unavailable_reason(topic) if self.epoch_state else None)

    def membership_problem(self, epoch: int | None = None) -> str | None:
        return self._problem or (None if epoch in (None, self.epoch) else CHANGING)

    # These methods are the links' `LinkOwner`.

    def is_name_taken(self, name: str, broker: int, now: float) -> bool:
        is_own = name == self.membership.own.name
        return is_own or any(link.name == name and link.broker != broker for link in self._links.up)

    def on_link_up(self, link: Link, now: float) -> None:
        if self._core.groups.by_id and not link.connection.parameters.capabilities & Capability.GROUPS:
            self._links.warn_of_refusal(link.connection.path.remote, LACKS_GROUPS)
            link.connection.close(Code.UNSUPPORTED, now, LACKS_GROUPS)
        elif _is_older(link) and any(
            each.startswith(SESSION_PREFIX) for each in self._core.log.state.logs.by_topic
        ):
            self._links.warn_of_refusal(link.connection.path.remote, LACKS_SESSIONS)
            link.connection.close(Code.UNSUPPORTED, now, LACKS_SESSIONS)
        else:
            self._has_older_peer |= _is_older(link)
        self._has_news = True

    def on_link_down(self, link: Link, now: float) -> None:
        self._has_news = True
        self._has_older_peer &= any(_is_older(each) for each in self._links.up if each is not link)
        if (broker := self.mesh.remove(link)) is None:
            return
        if broker in self.membership.member_ids or (self.epoch_state and self.epoch_state.depends_on(broker)):
            self.membership.wants_view = True  # Records may be lost, and are never sent again.
        if broker not in self.mesh.peers:
            self.membership.on_unlinked(broker, now)
            self.capacities.on_report(broker, None)

    def on_record(self, link: Link, incoming: Incoming, now: float) -> None:
        kind, body, broker = incoming.kind, incoming.body, self.mesh.broker_of.get(link)
        if link.connection.closing:
            return
        if kind == Kind.REDIRECT and body != self.membership.encoded_view:
            self.membership.on_peer_view(decode_view(body), link.name, now)
        elif kind == Kind.STANDING:
            self._on_status(STANDING.decode(body), link, incoming.channel == CONTROL_CHANNEL)
        elif kind == Kind.BALLOT and broker is not None:
            check_ballot(ballot := BALLOT.decode(body), self.membership.view)
            self.membership.paxos.receive(broker, ballot, now)
        elif kind == Kind.CAPACITY and broker is not None:
            self.capacities.on_report(broker, CAPACITY.decode(body))
        # Records of other epochs are dropped, which fences off a former owner.
        elif kind in EPOCH_KINDS and self.epoch_state and epoch_of(body) == self.epoch_state.view.epoch:
            if broker is None:
                raise MalformedPacket("a broker sent copies before it said who it is")
            self.epoch_state.receive(broker, incoming, now)

    def _on_status(self, status: MemberStatus, link: Link, is_latest: bool) -> None:
        view, member, self._has_news = self.membership.view, status.member, True
        is_same = member.name == link.name and self.mesh.broker_of.get(link, member.broker) == member.broker
        require(is_same, "a broker has changed its identity")
        if member.broker != self.membership.own.broker and (view is None or status.ring in (0, view.ring)):
            self.mesh.identify(link, member.broker)
            if is_latest:
                self.membership.on_status(status)

    def _on_peer(self, peer: RingPeer) -> None:
        """Start the peer's channel with our view and status, since it may overtake the control channel."""
        if self.membership.view:
            peer.send(Kind.REDIRECT, self.membership.encoded_view)
        peer.send(Kind.STANDING, STANDING.encode(self.membership.status))
        self.capacities.send_to(peer)
        if self.epoch_state:
            self.epoch_state.on_linked(peer.broker, self.membership.polled_at)

    def _start_epoch(self, now: float) -> None:
        before, self._has_news, self._problem = self.epoch_state, True, CHANGING
        if before:
            before.replication.is_over = True
        state = self.epoch_state = EpochState(self._core, self.membership, self.capacities.reports)
        state.start(now)
        # The view must be on disk before the report, so that not even a restart lets a former owner go on.
        self.membership.save(lambda now: state.report(now) if state is self.epoch_state else None)
        self._clients.on_view(before, state, now)

    def _advance_membership(self, now: float) -> None:
        membership, capacities = self.membership, self.capacities
        had_shortfall, lacks_room = capacities.shortfall is not None, capacities.must_stay_out(now)
        membership.leaving = self._is_stopping or lacks_room or self._core.log.is_unwritable
        if capacities.shortfall and not had_shortfall:
            self._links.log.warning("the broker stays out of the ring for now: %s", capacities.shortfall)
        membership.advance(now)
        if membership.view is None:
            self.epoch_state = None
        elif not self._links.is_closing:
            self.mesh.call([each for each in membership.members if each.name != membership.own.name], now)
        self.mesh.broadcast(membership.status, membership.encoded_view, now)

    def _review_problem(self, now: float) -> None:
        membership, before = self.membership, self._problem
        self._problem = membership_problem(membership, bool(self.epoch_state and self.epoch_state.has_begun))
        if self.capacities.shortfall and not membership.is_member:
            self._problem = f"{self._problem}; {self.capacities.shortfall}"
        if self._problem and not before:  # Publishers that are already waiting have to learn why.
            self._core.log.state.commits.fail_receipts(now)
        is_cut_off = bool(membership.unlinked) and not membership.is_quorum(membership.reachable)
        if is_cut_off and membership.is_member and not self._is_stopping and self._problem != self._warned_of:
            self._links.log.warning("%s", self._problem)
        self._warned_of = self._problem if is_cut_off else None

    def _add_status(self, status: dict[str, Any]) -> None:
        status["ring"] = ring_row(self._core, self.membership, self.epoch_state)
        status["peers"] = peer_rows(self.membership, self._links)
