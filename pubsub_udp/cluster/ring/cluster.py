"""Joins one broker's exchange, sessions and journal to the ring."""

from collections.abc import Collection
from functools import partial
from random import Random
from typing import Any, Final

from pubsub_udp.broker.answer import Answer
from pubsub_udp.broker.cluster import Federation
from pubsub_udp.broker.frontends.native.connection import Session
from pubsub_udp.broker.lazy_tables import LazyList, in_order
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.requests import Facilities
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.ring.epoch_state import EpochState
from pubsub_udp.cluster.ring.view_coordinator import ViewCoordinator
from pubsub_udp.cluster.tree.convergence import Then
from pubsub_udp.transport.backoff import WAIT_WITHIN_GRACE
from pubsub_udp.transport.node import NEVER, Address, format_address
from pubsub_udp.wire.control import EVICT, Code, Command, Outcome
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import REDIRECT

# In which the clients of a topic or command reach its new owner. One that was refused asks again in 0.5 s.
RETURN_WAIT: Final = 0.75
# After a restart, a client's next call or heartbeat may be a whole retry interval away.
RETURN_WAIT_AFTER_START: Final = RETURN_WAIT + WAIT_WITHIN_GRACE


class RingCluster(Federation):
    """Clients take each request to its owner themselves, so most news need go nowhere."""

    def __init__(
        self,
        facilities: Facilities,
        sessions: Sessions,
        links: LinkManager,
        journal: MessageLog,
        facts: dict[str, bytes],
        address: Address,
        announced: tuple[str, int],
        random: Random,
    ) -> None:
        super().__init__(facilities.exchange)
        self._commands = facilities.commands
        self._sessions = sessions
        self._journal = journal
        self._links = links
        self._redirect = b""
        self._now = 0.0
        self._started_at = NEVER
        self._after_return: list[Then] = []
        self.coordinator = ViewCoordinator(
            self._exchange.settings, links, journal, facts, address, announced, self._on_view, random
        )
        self.link_owner = self.coordinator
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
        return has_all and len(membership.reachable) == len(names) and self.obstacle(None) is None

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
            self._exchange.settings.name,
        )
        members = membership.view.members if membership.view else []
        neighbours = (
            epoch_state.placement.neighbours(name) if epoch_state and membership.is_member else (None, None)
        )
        status["ring"] = {
            "members": [member.name for member in members],
            "predecessor": neighbours[0],
            "successor": neighbours[1],
            "owned": LazyList(in_order(list(self._exchange.topics))),
            "backed_up": LazyList(in_order(list(self._journal.logs.by_topic), self._is_backed_up)),
            "epoch": self.epoch,
            "copies": epoch_state.placement.copies if epoch_state else None,
            "restored": epoch_state is not None and membership.complete == self.epoch,
            "problem": self.obstacle(None),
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

    def obstacle(self, topic: str | None) -> str | None:
        epoch_state = self.coordinator.epoch_state
        if (obstacle := self.coordinator.obstacle()) or epoch_state is None:
            return obstacle
        if topic is not None and topic not in self._journal.owned and not epoch_state.owns(topic):
            return f"the broker {epoch_state.placement.owner(topic).name!r} owns it"
        return epoch_state.obstacle(topic)

    def obstacle_to_members(self, epoch: int | None) -> str | None:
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

    def on_presence(self, member: Member, is_away: bool | None) -> None:
        if is_away is False:
            self._tell_view(member)

    def when_rivals_are_known(self, then: Then, now: float) -> None:
        if self.awaits_clients:
            self._after_return.append(then)
        else:
            then(now)

    def objection_to_client(self, rts: Rts, key_name: str) -> Code:
        return Code.OK if self.coordinator.membership.view else Code.UNAVAILABLE

    def objection_to_batch(self, topic: str, recipient: str | None) -> Answer | None:
        objection = super().objection_to_batch(topic, recipient)
        return (Code.UNAVAILABLE, "") if objection and self.awaits_clients else objection

    def call(self, caller: Member, command: Command, request: OpenRequest, now: float) -> None:
        if command.name != EVICT and self.awaits_clients:
            request.reply(Outcome(0, Code.UNAVAILABLE, b"the ring is changing"), now)
        else:
            super().call(caller, command, request, now)

    def _on_view(self, before: EpochState | None, now: float) -> None:
        assert self.coordinator.epoch_state
        exchange, membership, self._now = self._exchange, self.coordinator.membership, now
        self._redirect = REDIRECT.encode(self.coordinator.epoch_state.view._replace(past=()))
        exchange.cursors.clear()  # only the logs know what has survived
        for member, topics in list(exchange.advertisements.by_member.items()):
            for topic in [each for each in topics if not self.owns(each)]:
                exchange.advertisements.withdraw(member, topic)
        if membership.is_member and not membership.knows_subscriptions:
            self._sessions.dismiss_all(now)  # while it was out, it was not told of clients that left
        for session in self._sessions.by_name.values():
            self._let_go_of_what_has_moved(session, before)
            self._tell_view(session.member)
        self._sessions.presence.publish_due_wills(now)  # drops those whose topics have moved
        if not self._is_planned(before):
            self._sessions.presence.admit_loss(partial(self._is_ours_to_warn, before))

    def _is_ours_to_warn(self, before: EpochState | None, client: str) -> bool:
        """A newcomer has no subscriptions yet, so the others speak for it."""
        assert self.coordinator.epoch_state
        owner = self.coordinator.epoch_state.placement.owner(client).broker
        is_newcomer = before is not None and all(each.broker != owner for each in before.view.members)
        return is_newcomer or self.owns(client)

    def _let_go_of_what_has_moved(self, session: Session, before: EpochState | None) -> None:
        member, will = session.member, session.requests.will
        for command in [each for each in self._commands.served_by(member) if not self.owns(each)]:
            self._commands.withdraw(member, command)
        if will and not self.owns(will.topic):
            session.requests.will = None
        if not self.coordinator.membership.is_member:
            member.watched_until = -NEVER
        elif before and before.owns(member.name):
            member.watched_until = member.away_at

    def _is_planned(self, before: EpochState | None) -> bool:
        """Whether the view has changed for a broker that joins or leaves in good order."""
        membership = self.coordinator.membership
        earlier = [member.broker for member in before.view.members] if before else membership.member_ids
        return earlier != membership.member_ids and {membership.own.broker, *membership.peers} >= set(earlier)

    def _tell_view(self, member: Member) -> None:
        if member.peer and (view := self.coordinator.membership.view):
            self._redirect = self._redirect or REDIRECT.encode(view._replace(past=()))  # from its store
            member.peer.connection.send_control(Kind.REDIRECT, self._redirect, self._now)
