"""Connects this broker's members to their groups' homes at other brokers, or makes this broker the home.

A member always has one poll open at each home, and the reply brings its messages. What its client settles
goes in a further poll at once. A call can fail with either half lost, so the member then joins anew under
another id, and sends its acknowledgements again. The home gives out again all else that it held.

When a member has no home in reach, this broker becomes one, and the group gets a gap. If the home had a
store, the member first waits for the grace period, so that the home's restart costs nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.join_request import join_here
from pubsub_udp.broker.membership import Membership
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import DONE, Answer, OnAnswer
from pubsub_udp.cluster.tree.group_homes import GroupHomes, Home, Rank, command_of, selection_of
from pubsub_udp.cluster.tree.remote_calls import RemoteCalls
from pubsub_udp.cluster.tree.remote_member import LONGEST_HOLD, NEXT_POLL_WITHIN
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import (
    GAP,
    JOIN,
    Code,
    GapNotice,
    GapReason,
    Join,
    MessageRange,
    MessageState,
    Outcome,
    Settlement,
)
from pubsub_udp.wire.group_calls import POLL, POLL_REPLY, Poll, Presence

FINAL_REFUSALS: Final = (Code.INVALID, Code.DENIED)
REROUTING_TIME: Final = 2.0  # A home that is out of reach for less may only be behind a link that has failed.


class _Poller:
    """Polls one home for one member."""

    def __init__(
        self, relay: "MemberRelay", home: str, calls: RemoteCalls, new_id: Callable[[], int]
    ) -> None:
        self.is_joined = False
        self._relay = relay
        self._membership = relay.membership
        self._home = home
        self._calls = calls
        self._new_id = new_id
        self._id = 0
        self._has_failed = True  # It has to join, for the first time or again.
        self._prefetch = 0  # as last sent
        self._open: dict[OpenRequest, list[MessageRange]] = {}
        self._unsent: list[MessageRange] = []

    def review(self, now: float) -> None:
        if any(not each.is_wanted(now) for each in self._open):
            self.start_over(now)
        if self._membership.is_away(now):
            self.leave(Presence.LOST, now)
        elif self._has_failed:
            replaces, self._id, self._has_failed = self._id, self._new_id(), False
            join = JOIN.encode(self._membership.join)
            self._send(Poll(0, 0, replaces=replaces, key=self._membership.session.key_name, join=join), now)
        else:
            self.poll([], now)

    def poll(self, ranges: list[MessageRange], now: float) -> None:
        self._unsent += [
            each for each in ranges if not self._has_failed or each.state == MessageState.ACKNOWLEDGED
        ]
        has_news = self._unsent or not self._open or self._prefetch != self._wanted
        if has_news and not self._has_failed:
            self._send(Poll(0, 0), now)

    def leave(self, presence: Presence, now: float) -> None:
        if not self._has_failed:
            self._send(Poll(0, 0, presence=presence), now)
            self._open, self._has_failed, self.is_joined = {}, True, False

    @property
    def _wanted(self) -> int:
        return self._membership.prefetch if self._membership.has_room else 0

    def _send(self, poll: Poll, now: float) -> None:
        def on_reply(outcome: Outcome, later: float) -> None:
            if request in self._open:
                self._on_reply(request, outcome, now, later)

        request = OpenRequest(on_reply, now + LONGEST_HOLD + NEXT_POLL_WITHIN)
        ranges, self._unsent, self._prefetch = self._unsent, [], self._wanted
        self._open[request] = ranges
        argument = POLL.encode(poll._replace(member=self._id, prefetch=self._prefetch, ranges=ranges))
        command = command_of(self._membership.group_id)
        self._calls.ask_server(self._home, self._membership.session.name, command, argument, request, now)

    def _on_reply(self, request: OpenRequest, outcome: Outcome, sent_at: float, now: float) -> None:
        if outcome.code != Code.OK:
            self.start_over(now)
            if outcome.code in FINAL_REFUSALS:
                self._relay.on_answer((Code(outcome.code), outcome.text), now)
            return
        held_us, items = POLL_REPLY.decode(outcome.body)
        sent = now - max(0.0, now - sent_at - held_us / 1e6) / 2
        for topic, is_gap, age_us, body in items:
            item = (
                GAP.decode(body) if is_gap else Batch(decode_batch_head(body), body, sent - age_us / 1e6, now)
            )
            self._membership.send(topic, item, now)
        del self._open[request]
        self.is_joined = True
        self._relay.on_answer(DONE, now)
        self.poll([], now)

    def start_over(self, now: float) -> None:
        """Give up the open polls. The next review joins again, under a new id."""
        failed, self._open, self._has_failed, self.is_joined = self._open, {}, True, False
        for request, ranges in failed.items():
            self._unsent += [each for each in ranges if each.state == MessageState.ACKNOWLEDGED]
            request.cancel(now)


class MemberRelay:
    def __init__(self, membership: Membership, relays: "GroupRelays") -> None:
        self.membership = membership
        self.pollers: dict[Home, _Poller] = {}
        self.on_joined: OnAnswer | None = None
        self.last_homes: set[Home] = set()  # It had these elsewhere, when it last had a home anywhere.
        self.was_at_home_here = False
        self.home_timeout = REROUTING_TIME
        self.lacks_home_since = NEVER
        self.has_reported_gap = False
        self._relays = relays

    def settle(self, settlement: Settlement, now: float) -> None:
        for poller in list(self.pollers.values()):
            poller.poll(list(settlement.ranges), now)

    def leave(self, has_said_goodbye: bool, now: float) -> None:
        self._relays.all.pop(self, None)
        pollers, self.pollers = self.pollers, {}
        for poller in pollers.values():
            poller.leave(Presence.LEFT if has_said_goodbye else Presence.LOST, now)

    def on_answer(self, answer: Answer, now: float) -> None:
        on_joined, self.on_joined = self.on_joined, None
        if on_joined:
            on_joined(answer, now)
        elif answer != DONE:
            self._relays.report_gap(self, answer[1])


class GroupRelays:
    def __init__(self, router: Router, core: BrokerCore, homes: GroupHomes, calls: RemoteCalls) -> None:
        self.all: dict[MemberRelay, None] = {}
        self._router = router
        self._core = core
        self._homes = homes
        self._calls = calls

    def join(self, membership: Membership, join: Join, then: OnAnswer, now: float) -> None:
        """Join the group at its homes, or make one here. Call `then` once the member is in."""
        if not self._router.is_ready:
            self._router.when_settled(partial(self.join, membership, join, then))
            return
        if not membership.subscription.is_open:
            return
        relay = (
            membership.relay if isinstance(membership.relay, MemberRelay) else MemberRelay(membership, self)
        )
        if join.subscribe.expiry_s != membership.join.subscribe.expiry_s:  # Only a new join tells the homes.
            for poller in relay.pollers.values():
                poller.start_over(now)
        membership.relay, membership.join, self.all[relay] = relay, join, None
        group_id, request = membership.group_id, join.subscribe
        is_here = group_id in self._core.groups.by_id or self._core.log.offsets.exists(group_id)
        if not is_here and self._homes.elsewhere(group_id):
            relay.on_joined = then
            self._follow_homes(relay, now)
            self._note_homes(relay, False)
            if any(poller.is_joined for poller in relay.pollers.values()):
                relay.on_answer(DONE, now)
        elif not is_here and request.standing_us and request.durable and not self._core.log.has_every_message:
            relay.home_timeout = (
                self._core.context.settings.grace
            )  # Its home may be a broker that is not back.
            then(DONE, now)
        else:
            self._join_here(relay, join, Rank.STORED, then, now)

    def review(self, now: float) -> None:
        for relay in list(self.all) if self._router.is_ready else ():
            membership, groups = relay.membership, self._core.groups
            self._follow_homes(relay, now)
            group = groups.by_id.get(membership.group_id)
            is_in = group is not None and membership.id in group.dispatcher.members
            self._note_homes(relay, is_in)
            if not is_in and (group or membership.group_id in self._homes) and not membership.is_away(now):
                self._join_here(relay, membership.join, Rank.STORED, relay.on_answer, now)
            elif is_in or relay.pollers or membership.is_away(now):
                relay.lacks_home_since = NEVER
            else:
                relay.lacks_home_since = min(relay.lacks_home_since, now)
                if relay.on_joined or now >= relay.lacks_home_since + relay.home_timeout:
                    self._take_over(relay, now)

    def report_gap(self, relay: MemberRelay, reason: str) -> None:
        """Tell the member once, by a gap, that it is cut off from messages of its group."""
        if not relay.has_reported_gap:
            relay.has_reported_gap, membership = True, relay.membership
            text = "%r cannot reach all of its group %r: %s"
            self._core.context.logger.warning(text, membership.session.name, membership.join.group, reason)
            membership.subscription.report_gap(
                membership.join.subscribe.patterns[0], GapNotice(GapReason.CUT_OFF)
            )

    def _note_homes(self, relay: MemberRelay, is_here: bool) -> None:
        """Give a gap when the member goes on without a home that may have had messages for the group.

        A home has none left if it ends while its broker and another home stay, or if a store brings it back.
        """
        homes, before = set(relay.pollers), relay.last_homes
        if not (homes or is_here) or (homes, is_here) == (before, relay.was_at_home_here):
            return
        is_replaced = before.isdisjoint(homes) and not relay.was_at_home_here
        is_restored = any(each.rank == Rank.RESTORED for each in homes - before)
        lost = [
            each for each in before - homes if is_replaced or each.broker not in self._router.tree.brokers
        ]
        if lost and not is_restored:
            self.report_gap(relay, "its home is out of reach")
        relay.last_homes, relay.was_at_home_here, relay.has_reported_gap = homes, is_here, False

    def _follow_homes(self, relay: MemberRelay, now: float) -> None:
        """Poll the homes of the member's selection. One that is joining asks any, to hear its refusal."""
        membership, subscription = relay.membership, relay.membership.subscription
        key = membership.session.key_name
        selection = selection_of(membership.group_id, subscription.patterns, str(subscription.where), key)
        found = self._homes.elsewhere(membership.group_id)
        homes = [each for each in found if each.selection == selection or each in relay.pollers]
        homes = homes or (found if relay.on_joined else [])
        for home in [each for each in relay.pollers if each not in homes]:
            relay.pollers.pop(home).leave(Presence.LOST, now)
        if homes:
            is_stored = min(homes).rank < Rank.IN_MEMORY
            relay.home_timeout = self._core.context.settings.grace if is_stored else REROUTING_TIME
        for home in homes:
            if relay in self.all:
                poller = relay.pollers.get(home) or _Poller(relay, home.name, self._calls, self._new_id)
                relay.pollers[home] = poller
                poller.review(now)

    def _take_over(self, relay: MemberRelay, now: float) -> None:
        """Become the home. Unless the member is only now joining, it asks for a replay of what it missed."""
        join = relay.membership.join
        if not relay.on_joined:
            standing_us = max(1, int((now - relay.membership.subscription.since) * 1e6))
            join = join._replace(subscribe=join.subscribe._replace(standing_us=standing_us))
        self._join_here(relay, join, Rank.STORED_SUCCESSOR, relay.on_answer, now)

    def _join_here(self, relay: MemberRelay, join: Join, rank: Rank, then: OnAnswer, now: float) -> None:
        """Join the group here, and announce this home. It gets that rank only if a store keeps it."""

        def announce(now: float) -> None:
            self._homes.announce(
                group_id, rank if source.is_durable and self._core.log.outlives_the_broker else Rank.IN_MEMORY
            )
            then(DONE, now)

        group_id = relay.membership.group_id
        if (answer := join_here(self._core, relay.membership, join, now)) == DONE:
            source = self._core.groups.by_id[group_id].subscription
            self._core.context.events.when_settled(announce, now, source)
        else:
            then(answer, now)

    def _new_id(self) -> int:
        return self._core.context.random.getrandbits(64) or 1
