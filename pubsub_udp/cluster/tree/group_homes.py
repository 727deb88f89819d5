"""Offers this broker's groups to members at other brokers.

A group's *home* is the broker that has its source. The home appears in the directory as a client that serves
a command of that group, and other brokers poll it with calls of that command (`group_relays.py`). A broker
stays the home of a durable group while no member is there, and across restarts.

Two brokers can become homes of one group, at the same moment or on two sides of a cut. Members then poll
both. The home whose name sorts later passes over what is published from then on, since the other has that.
It hands out its backlog, and then ends. So a message can come twice. If the other home goes away
meanwhile, the group gets a gap.
"""

from collections.abc import Iterable
from enum import IntEnum
from functools import partial
from typing import Final, NamedTuple

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.groups.names import digest, is_derived_id
from pubsub_udp.broker.groups.table import Group
from pubsub_udp.broker.join_request import join_group
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.cluster.tree.local_delivery import UNKNOWN_GAP
from pubsub_udp.cluster.tree.remote_member import RemoteMember
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import JOIN, Code, Outcome
from pubsub_udp.wire.group_calls import GROUP_COMMAND_PREFIX, POLL, Poll, Presence
from pubsub_udp.wire.peering import Call, Offer, Route

UNKNOWN_MEMBER: Final[Answer] = Code.NOT_SUBSCRIBED, ""


class Rank(IntEnum):
    """Of two homes the one with the lower rank stays."""

    RESTORED = 0
    STORED = 1
    STORED_SUCCESSOR = 2  # It has taken the place of a home that was out of reach.
    IN_MEMORY = 3


def command_of(group_id: str) -> str:
    return GROUP_COMMAND_PREFIX + digest(group_id)


def selection_of(group_id: str, patterns: Iterable[str], where: str, key: str) -> str:
    """Return what two homes must have in common. Two durable groups of one name can differ in it."""
    return "" if is_derived_id(group_id) else digest(sorted(patterns), where, key)


class Home(NamedTuple):
    """A home's name in the directory is its command and these three, with a `/` before each."""

    rank: int
    run: str  # This is random, so that members can tell a group that was made anew.
    selection: str
    name: str
    broker: int

    @classmethod
    def of(cls, route: Route) -> "Home":
        *_, rank, run, selection = f"//{route.client}".split("/")
        return cls(
            int(rank) if rank.isdecimal() else Rank.IN_MEMORY, run, selection, route.client, route.broker
        )


class _OwnHome:
    def __init__(self, group_id: str, name: str, broker: int) -> None:
        self.group_id = group_id
        self.name = name
        self.facts = Route(name, broker, broker, 1, 0, False), Offer(command_of(group_id), name)
        self.yields_from = NEVER


class GroupHomes:
    def __init__(self, router: Router, core: BrokerCore) -> None:
        self.answerable: dict[RemoteMember, None] = {}  # Their polls can be answered.
        self._router = router
        self._core = core
        self._has_started = False
        self._by_group: dict[str, _OwnHome] = {}
        self._by_name: dict[str, _OwnHome] = {}
        self._members: dict[int, tuple[RemoteMember, Group]] = {}

    def __contains__(self, group_id: str) -> bool:
        return group_id in self._by_group and self._exists(group_id)

    def announce(self, group_id: str, rank: Rank) -> None:
        """Announce a home. All brokers must route to its subscription by now, since others yield to it."""
        if group_id not in self._by_group and self._exists(group_id):
            record = self._core.log.offsets.record_of(group_id)
            selection = selection_of(group_id, record.patterns, record.where, record.owner) if record else ""
            run = self._core.context.random.getrandbits(64)
            name = f"{command_of(group_id)}/{int(rank)}/{run:016x}/{selection}"
            home = _OwnHome(group_id, name, self._router.tree.own)
            self._by_group[group_id] = self._by_name[home.name] = home
            for fact in home.facts:
                self._router.hold(fact)

    def elsewhere(self, group_id: str) -> list[Home]:
        """Return the group's homes at other brokers."""
        routes = self._router.directory.servers_of(command_of(group_id))
        return [Home.of(route) for route in routes if route.broker != self._router.tree.own]

    def on_call(self, call: Call, request: OpenRequest, now: float) -> None:
        try:
            poll = POLL.decode(call.argument)
            code, text = self._admit(call, poll, now) if poll.join else DONE
        except (MalformedPacket, InvalidArgument) as error:
            code, text = Code.INVALID, str(error)
        if code == Code.OK and not self._is_member(poll.member):
            code, text = UNKNOWN_MEMBER
        if code != Code.OK:
            request.reply(Outcome(0, code, text.encode()), now)
            return
        remote, group = self._members[poll.member]
        group.dispatcher.settle(group.dispatcher.members[poll.member], poll.prefetch, poll.ranges, now)
        group.wake()
        remote.hold(request, partial(self._remove, poll.member, False), now)
        if poll.presence != Presence.PRESENT:
            self._remove(poll.member, poll.presence == Presence.LEFT, now)
        elif poll.join:  # Its client waits for this answer, so messages must reach the group by then.
            self._core.context.events.when_settled(remote.answer, now)

    def advance(self, now: float) -> None:
        while self.answerable:
            self.answerable.popitem()[0].answer(now)

    def review(self, now: float) -> None:
        if not self._has_started:  # The store's subscriptions are restored after the cluster is built.
            self._has_started = True
            for group_id in self._core.log.offsets.shared_durables():
                self.announce(group_id, Rank.RESTORED)
        for member_id, (remote, _) in list(self._members.items()):
            if remote.is_away(now) or self._is_out_of_reach(remote) or not self._is_member(member_id):
                self._remove(member_id, False, now)
            else:
                remote.review(now)
        for home in list(self._by_group.values()):
            if self._exists(home.group_id) and self._router.is_ready:
                self._yield_if_second(home, now)
            if not self._exists(home.group_id):
                del self._by_group[home.group_id], self._by_name[home.name]
                for fact in home.facts:
                    self._router.release(fact)

    def _exists(self, group_id: str) -> bool:
        group = self._core.groups.by_id.get(group_id)
        return bool(group.name) if group else self._core.log.offsets.is_shared(group_id)

    def _is_out_of_reach(self, remote: RemoteMember) -> bool:
        """Return whether the member's broker has left the network, which no call shows between two polls."""
        if not remote.broker and (route := self._router.directory.route_to(remote.client)):
            remote.broker = route.broker
        return self._router.is_ready and remote.broker != 0 and remote.broker not in self._router.tree.brokers

    def _is_member(self, member_id: int) -> bool:
        _, group = self._members.get(member_id, (None, None))
        return group is not None and self._core.groups.by_id.get(group.id) is group

    def _admit(self, call: Call, poll: Poll, now: float) -> Answer:
        core, home, join = self._core, self._by_name.get(call.client), JOIN.decode(poll.join)
        if not poll.member or poll.member in self._members:
            raise MalformedPacket("a member's id is 0, or in use")
        if home is None or not self._exists(home.group_id) or core.unavailable_reason(None):
            return UNKNOWN_MEMBER
        if core.log.offsets.owner_of(home.group_id) not in ("", poll.key):
            action = f"use the durable subscription {home.group_id!r}, which is another key's"
            return Code.DENIED, f"the key {poll.key!r} may not {action}"
        remote = RemoteMember(call.caller, self.answerable, now)
        answer = join_group(core, home.group_id, poll.member, Session(call.caller, 0), join, remote, now)
        if answer == DONE:
            self._members[poll.member] = remote, core.groups.by_id[home.group_id]
            core.groups.by_id[home.group_id].source.skip_from = home.yields_from
            self._remove(poll.replaces, False, now)
        return answer

    def _remove(self, member_id: int, has_said_goodbye: bool, now: float) -> None:
        if member_id in self._members:
            is_member, (remote, group) = self._is_member(member_id), self._members.pop(member_id)
            remote.close(now)
            if is_member and not has_said_goodbye and is_derived_id(group.id):
                self._core.groups.keep_for_grace(group, now)
            if is_member:
                self._core.groups.remove_member(group, member_id, has_said_goodbye, now)

    def _yield_if_second(self, home: _OwnHome, now: float) -> None:
        own = Home.of(home.facts[0])
        is_second = any(
            each < own and each.selection == own.selection for each in self.elsewhere(home.group_id)
        )
        home.yields_from = min(home.yields_from, now) if is_second else NEVER
        groups, offsets = self._core.groups, self._core.log.offsets
        if group := groups.by_id.get(home.group_id):
            if not is_second and group.source.has_skipped:
                group.source.has_skipped = False
                group.subscription.report_gap(next(iter(group.subscription.patterns)), UNKNOWN_GAP)
            group.source.skip_from = home.yields_from
        # What was published before it yielded may still be on its way here.
        is_due = now >= home.yields_from + self._core.context.settings.stall_time
        if is_due and (group is None or group.source.is_empty) and not offsets.has_unread(home.group_id):
            if group:
                groups.close(group, now)
            offsets.delete(home.group_id)
