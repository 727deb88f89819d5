"""Offers this broker's groups to members at other brokers.

A group's *home* is the broker that has its source. The home appears in the directory as a client that serves
a command of that group, and other brokers poll it with calls of that command (`group_relays.py`). A broker
stays the home of a durable group while no member is there, and across restarts.

Two brokers can become homes of one group, at the same moment or on two sides of a cut. Members then poll
both. The home whose name sorts later passes over what is published from then on, since the other has that.
It hands out its backlog, and then ends. So a message can come twice, but none is left behind.
"""

from enum import IntEnum
from functools import partial
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.groups.names import digest
from pubsub_udp.broker.groups.table import Group
from pubsub_udp.broker.join_request import join_group
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.cluster.tree.remote_member import RemoteMember
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import JOIN, Code, Outcome
from pubsub_udp.wire.group_calls import GROUP_COMMAND_PREFIX, POLL, Poll, Presence
from pubsub_udp.wire.peering import Call, Offer, Route

UNKNOWN_MEMBER: Final[Answer] = Code.NOT_SUBSCRIBED, ""


class Rank(IntEnum):
    """A home's name begins with this. Of two homes the one with the lower rank stays."""

    RESTORED = 0
    STORED = 1
    STORED_STAND_IN = 2  # It has taken the place of a home that was out of reach.
    IN_MEMORY = 3


def command_of(group_id: str) -> str:
    return GROUP_COMMAND_PREFIX + digest(group_id)


def rank_of(home: str) -> int:
    digit = home.rpartition("/")[2][:1]
    return int(digit) if digit.isdecimal() else Rank.IN_MEMORY


class _Home:
    def __init__(self, group_id: str, rank: Rank, broker: int) -> None:
        self.group_id = group_id
        self.command = command_of(group_id)
        self.name = f"{self.command}/{int(rank)}{broker:016x}"
        self.facts = Route(self.name, broker, broker, 1, 0, False), Offer(self.command, self.name)
        self.yields_from = NEVER


class GroupHomes:
    def __init__(self, router: Router, core: BrokerCore) -> None:
        self.with_news: dict[RemoteMember, None] = {}  # Their polls can be answered.
        self._router = router
        self._core = core
        self._has_started = False
        self._by_group: dict[str, _Home] = {}
        self._by_name: dict[str, _Home] = {}
        self._members: dict[int, tuple[RemoteMember, Group]] = {}

    def __contains__(self, group_id: str) -> bool:
        return group_id in self._by_group and self._exists(group_id)

    def announce(self, group_id: str, rank: Rank) -> None:
        """Announce a home. Call this only once its subscription holds everywhere, since others rely on it."""
        if group_id not in self._by_group and self._exists(group_id):
            home = _Home(group_id, rank, self._router.tree.own)
            self._by_group[group_id] = self._by_name[home.name] = home
            for fact in home.facts:
                self._router.hold(fact)

    def elsewhere(self, group_id: str) -> list[str]:
        """Return the names of the group's homes at other brokers."""
        routes = self._router.directory.servers_of(command_of(group_id))
        return [route.client for route in routes if route.broker != self._router.tree.own]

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
        elif poll.join:  # The member's client waits for this answer, and then for the source to be in effect.
            self._core.context.events.when_settled(remote.answer, now)

    def advance(self, now: float) -> None:
        while self.with_news:
            self.with_news.popitem()[0].answer(now)

    def review(self, now: float) -> None:
        if not self._has_started:  # The store's subscriptions are restored after the cluster is built.
            self._has_started = True
            for group_id in self._core.log.offsets.shared_durables():
                self.announce(group_id, Rank.RESTORED)
        for member_id, (remote, _) in list(self._members.items()):
            if remote.is_away(now) or not self._is_member(member_id):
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

    def _is_member(self, member_id: int) -> bool:
        _, group = self._members.get(member_id, (None, None))
        return group is not None and self._core.groups.by_id.get(group.id) is group

    def _admit(self, call: Call, poll: Poll, now: float) -> Answer:
        core, home, join = self._core, self._by_name.get(call.client), JOIN.decode(poll.join)
        if home is None or not self._exists(home.group_id) or core.unavailable_reason(None):
            return UNKNOWN_MEMBER
        if core.log.offsets.owner_of(home.group_id) not in ("", poll.key):
            action = f"use the durable subscription {home.group_id!r}, which is another key's"
            return Code.DENIED, f"the key {poll.key!r} may not {action}"
        remote = RemoteMember(self.with_news, now)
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
            if is_member:
                self._core.groups.remove_member(group, member_id, has_said_goodbye, now)

    def _yield_if_second(self, home: _Home, now: float) -> None:
        is_second = any(name < home.name for name in self.elsewhere(home.group_id))
        home.yields_from = min(home.yields_from, now) if is_second else NEVER
        groups, offsets = self._core.groups, self._core.log.offsets
        if group := groups.by_id.get(home.group_id):
            group.source.skip_from = home.yields_from
        # What was published before it yielded may still be on its way here.
        is_due = now >= home.yields_from + self._core.context.settings.stall_time
        if is_due and (group is None or group.source.is_empty) and not offsets.has_unread(home.group_id):
            if group:
                groups.close(group, now)
            offsets.delete(home.group_id)
