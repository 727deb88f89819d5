"""Joins one broker's core, sessions and journal to the ring."""

from collections.abc import Collection
from functools import partial
from typing import Any, Final

from pubsub_udp.broker.cluster import Event, PresenceEvent
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.lazy_tables import LazyList, in_order
from pubsub_udp.broker.receipt import Then
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.ring.epoch_state import EpochState
from pubsub_udp.cluster.ring.view_coordinator import ViewCoordinator
from pubsub_udp.transport.backoff import WAIT_WITHIN_GRACE
from pubsub_udp.transport.node import NEVER, Address, format_address
from pubsub_udp.wire.control import Advertise, Code
from pubsub_udp.wire.ring import REDIRECT

# In which the clients of a topic or command reach its new owner. One that was refused asks again in 0.5 s.
RETURN_WAIT: Final = 0.75
# After a restart, a client's next call or heartbeat may be a whole retry interval away.
RETURN_WAIT_AFTER_START: Final = RETURN_WAIT + WAIT_WITHIN_GRACE


class RingCluster:
    """It is the core's `Events` and `Placement`. It forwards nothing, since clients go to each owner."""

    def __init__(
        self, core: BrokerCore, links: LinkManager, address: Address, announced: tuple[str, int]
    ) -> None:
        self._core = core
        self._commands = core.commands
        self._sessions = core.sessions
        self._journal = core.log.state
        self._links = links
        self._redirect = b""
        self._now = 0.0
        self._started_at = NEVER
        self._after_return: list[Then] = []
        links.owner = self.coordinator = ViewCoordinator(core, links, address, announced, self._on_view)
        core.context.events = core.context.placement = self
        core.status_sources.append(self.add_rows)
        self._has_restarted = self.coordinator.membership.view is not None

    @property
    def has_work(self) -> bool:
        return self.coordinator.has_work

    @property
    def is_linked(self) -> bool:
        is_unanswered = any(dial.problem for dial in self.coordinator.mesh.seeds) and not self._links.up
        return is_unanswered or self.coordinator.obstacle() is None

    @property
    def is_drained(self) -> bool:
        return self.coordinator.has_left

    @property
    def epoch(self) -> int:
        return self.coordinator.epoch_state.view.epoch if self.coordinator.epoch_state else 0

    def advance(self, now: float) -> None:
        self._now, self._started_at = now, min(self._started_at, now)
        self.coordinator.advance(now)
        while self._after_return and not self.awaits_clients:
            self._after_return.pop(0)(now)

    def is_whole(self, names: Collection[str]) -> bool:
        """Whether it consists of these brokers, and every topic has all its copies."""
        membership, epoch_state = self.coordinator.membership, self.coordinator.epoch_state
        if epoch_state is None or membership.complete != self.epoch or membership.wants_view:
            return False
        has_all = {member.name for member in epoch_state.view.members} == set(names)
        return has_all and len(membership.reachable) == len(names) and self.unavailable_reason(None) is None

    def deadline(self) -> float:
        return self.coordinator.deadline()

    def leave(self) -> None:
        self.coordinator.leave()

    def announce(self, host: str, port: int) -> None:
        """Sets the address at which others reach this member. A change reaches them in the next view."""
        membership = self.coordinator.membership
        membership.own = membership.own._replace(host=host or membership.own.host, port=port)

    def review(self, now: float) -> None:
        """The ring keeps a shorter interval of its own."""

    def tidy(self, now: float) -> None:
        """It has no channels to retire."""

    def add_rows(self, status: dict[str, Any]) -> None:
        membership, epoch_state, name = (
            self.coordinator.membership,
            self.coordinator.epoch_state,
            self._core.context.settings.name,
        )
        members = membership.view.members if membership.view else []
        neighbours = (
            epoch_state.placement.neighbours(name) if epoch_state and membership.is_member else (None, None)
        )
        status["ring"] = {
            "members": [member.name for member in members],
            "predecessor": neighbours[0],
            "successor": neighbours[1],
            "owned": LazyList(in_order(list(self._core.topics.by_name))),
            "backed_up": LazyList(in_order(list(self._journal.logs.by_topic), self._is_backed_up)),
            "epoch": self.epoch,
            "copies": epoch_state.placement.copies if epoch_state else None,
            "restored": epoch_state is not None and membership.complete == self.epoch,
            "problem": self.unavailable_reason(None),
        }
        addresses: dict[str, str] = {}
        problems: dict[str, str | None] = {}
        for dial in self.coordinator.mesh.seeds:
            if not dial.link:
                problems[dial.name] = dial.problem
        for member in [each for each in members if each.name != name]:
            call = self.coordinator.mesh.dial_of(member)
            addresses[member.name] = (
                str(call.destination) if call else format_address((member.host, member.port))
            )
            if call and call.problem:
                problems[member.name] = call.problem
        for link in self._links.up:
            addresses[link.name] = format_address(link.connection.path.remote)
            problems[link.name] = self._links.problem_of(link)
        up = {link.name for link in self._links.up}
        status["peers"] = [
            {
                "name": each,
                "up": each in up,
                "publications_sent": self.coordinator.copied[each],
                "address": addresses.get(each),
                "problem": problems.get(each),
            }
            for each in addresses | problems
        ]

    def _is_backed_up(self, topic: str) -> bool:
        logs = self._journal.logs.by_topic
        return topic in logs and topic not in self._journal.owned and bool(logs.peek(topic).head.exists)

    def owns(self, key: str) -> bool:
        return self.coordinator.epoch_state is not None and self.coordinator.epoch_state.owns(key)

    def unavailable_reason(self, topic: str | None) -> str | None:
        epoch_state = self.coordinator.epoch_state
        if (obstacle := self.coordinator.obstacle()) or epoch_state is None:
            return obstacle
        if topic is not None and topic not in self._journal.owned and not epoch_state.owns(topic):
            return f"the broker {epoch_state.placement.owner(topic).name!r} owns it"
        return epoch_state.obstacle(topic)

    def membership_problem(self, epoch: int | None = None) -> str | None:
        return self.coordinator.obstacle() or (
            None if epoch in (None, self.epoch) else "the ring is changing"
        )

    @property
    def awaits_clients(self) -> bool:
        epoch_state = self.coordinator.epoch_state
        if self._has_restarted and self._now - self._started_at < RETURN_WAIT_AFTER_START:
            return True
        return (
            epoch_state is None
            or not epoch_state.has_begun
            or self._now - epoch_state.unblocked_at < RETURN_WAIT
        )

    def admit(self, session: Session, now: float) -> Code:
        return Code.OK if self.coordinator.membership.view else Code.UNAVAILABLE

    def notify(self, event: Event) -> None:
        if isinstance(event, PresenceEvent) and event.is_away is False:
            self._tell_view(event.session)

    def when_settled(self, then: Then, now: float, change: Subscription | Advertise | None = None) -> None:
        """A publisher with a strength waits for the others, which may be on their way to this owner."""
        if isinstance(change, Advertise) and change.has_strength and self.awaits_clients:
            self._after_return.append(then)
        else:
            then(now)

    def _on_view(self, before: EpochState | None, now: float) -> None:
        assert self.coordinator.epoch_state
        core, membership, self._now = self._core, self.coordinator.membership, now
        self._redirect = REDIRECT.encode(self.coordinator.epoch_state.view._replace(past=()))
        core.publishing.cursors.clear()  # only the logs know what has survived
        for session, topics in list(core.topics.advertisements.by_session.items()):
            for topic in [each for each in topics if not self.owns(each)]:
                core.topics.advertisements.withdraw(session, topic)
        if membership.is_member and not membership.knows_subscriptions:
            self._sessions.dismiss_all(now)  # while it was out, it was not told of clients that left
        for session in self._sessions.by_name.values():
            self._let_go_of_what_has_moved(session, before)
            self._tell_view(session)
        self._core.presence.publish_due_wills(now)  # drops those whose topics have moved
        if not self._is_planned(before):
            self._core.presence.report_lost_announcements(partial(self._is_ours_to_warn, before))

    def _is_ours_to_warn(self, before: EpochState | None, client: str) -> bool:
        """A newcomer has no subscriptions yet, so the others speak for it."""
        assert self.coordinator.epoch_state
        owner = self.coordinator.epoch_state.placement.owner(client).broker
        is_newcomer = before is not None and all(each.broker != owner for each in before.view.members)
        return is_newcomer or self.owns(client)

    def _let_go_of_what_has_moved(self, session: Session, before: EpochState | None) -> None:
        will = session.will
        for command in [each for each in self._commands.served_by(session) if not self.owns(each)]:
            self._commands.withdraw(session, command)
        if will and not self.owns(will.topic):
            self._sessions.set_will(session, None)
        if not self.coordinator.membership.is_member:
            session.watched_until = -NEVER
        elif before and before.owns(session.name):
            session.watched_until = session.away_at

    def _is_planned(self, before: EpochState | None) -> bool:
        """Whether the view has changed for a broker that joins or leaves in good order."""
        membership = self.coordinator.membership
        earlier = [member.broker for member in before.view.members] if before else membership.member_ids
        return earlier != membership.member_ids and {membership.own.broker, *membership.peers} >= set(earlier)

    def _tell_view(self, session: Session) -> None:
        if session.connection and (view := self.coordinator.membership.view):
            self._redirect = self._redirect or REDIRECT.encode(view._replace(past=()))  # from its store
            session.connection.send_ring_view(self._redirect, self._now)
