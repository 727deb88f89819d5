"""The table of the groups whose source is at this broker, and of this broker's clients that are members.

On a persistent log every source is a durable subscription, whose offsets are committed up to the oldest
message that is not acknowledged. So a restart or a failover repeats messages, and loses none.

A group ends with its last member, but not before the grace period has passed since any member was lost. It
also stays that long if it remembers what an offset cannot say: which messages are done, or were tried.
A member without a durable name may give an expiry, as a persistent MQTT session does. The group then stays
for that long after it has left.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final

from pubsub_udp.broker.context import Context
from pubsub_udp.broker.groups.dispatcher import Dispatcher
from pubsub_udp.broker.groups.member import Member, Outlet
from pubsub_udp.broker.groups.names import is_derived_id
from pubsub_udp.broker.groups.source import PendingBytes, Source
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.membership import Membership
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import WARNING_INTERVAL, Subscription
from pubsub_udp.broker.subscriptions import Subscriptions
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Code, Consumed, GapNotice, Join, Settlement

UNKNOWN_CLIENT: Final = ""  # After a restart, this stands for the absent members, whose names are not stored.


class Group:
    subscription: Subscription  # This is its source's, and is set before the group enters the table.

    def __init__(
        self, group_id: str, client: str, founder: int, join: Join, context: Context, table: "Groups"
    ) -> None:
        self.id = group_id
        self.founder = founder  # This is the id of the member that has opened the group here.
        self.name = join.group  # It is empty for a private group.
        self.wake: Callable[[], None] = partial(table.busy.setdefault, self)
        self.source = Source(context, table.log, table.pending_bytes, self.wake)
        self.dispatcher = Dispatcher(self.source, join.is_ordered)
        self.session = Session(client, 0, self.source)
        self.warned_at = -NEVER
        self.needed_until = -NEVER  # It does not end before this, even without members.
        self.absent: dict[str, float] = {}  # Nor does it before these clients' sessions expire.

    def add(self, member_id: int, client: str, join: Join, outlet: Outlet) -> None:
        self.wake()
        member = self.dispatcher.members.setdefault(member_id, Member(member_id, client, join, outlet))
        member.session_expiry = 0 if join.subscribe.durable else join.subscribe.expiry_s
        self.absent.pop(client, None)
        if member.session_expiry:
            self.absent.pop(UNKNOWN_CLIENT, None)

    def is_needed(self, now: float) -> bool:
        """Return whether the group has to stay although it has no members."""
        while self.absent and self.absent[first := next(iter(self.absent))] <= now:
            del self.absent[first]
        return now < self.needed_until or bool(self.absent)

    def longest_expiry(self, now: float) -> float:
        """Return for how long the session of some member, here or absent, may last without a client."""
        here = (each.session_expiry for each in self.dispatcher.members.values())
        return max((*here, *(until - now for until in self.absent.values())), default=0)

    @property
    def has_tried_messages(self) -> bool:
        return any(
            each.deliveries for batch in self.source.batches.values() for each in batch.messages.values()
        )

    @property
    def has_holes(self) -> bool:
        """Return whether a message is acknowledged that follows one that is not."""
        for batch in self.source.batches.values():
            first = next(iter(batch.messages))
            is_oldest = next(iter(batch.topic.batches)) == batch.number
            is_untouched = len(batch.messages) == batch.indices.stop - first
            if not (is_oldest and is_untouched):
                return True
        return False


class Groups:
    def __init__(self, context: Context, log: MessageLog, subscriptions: Subscriptions) -> None:
        self.by_id: dict[str, Group] = {}
        self.memberships: dict[Subscription, Membership] = {}
        self.busy: dict[Group, None] = {}  # These may have something to dispatch or to commit.
        self.pending_bytes = PendingBytes()
        self.log = log
        self._context = context
        self._subscriptions = subscriptions

    def add_membership(self, group_id: str, join: Join, subscription: Subscription) -> Membership:
        membership = Membership(self._context.random.getrandbits(64) or 1, group_id, join, subscription)
        self.memberships[subscription] = membership
        subscription.addressee = None if join.group else subscription.client
        subscription.on_closed = partial(self._on_left, membership)
        subscription.on_room = partial(self._wake, group_id)
        return membership

    def settle(self, session: Session, settlement: Settlement, now: float) -> None:
        subscription = self._subscriptions.of(session).get(settlement.subscription)
        if (membership := self.memberships.get(subscription) if subscription else None) is None:
            return
        membership.prefetch = settlement.prefetch
        if (group := self.by_id.get(membership.group_id)) and (
            member := group.dispatcher.members.get(membership.id)
        ):
            group.dispatcher.settle(member, settlement.prefetch, settlement.ranges, now)
            group.wake()
        if membership.relay:
            membership.relay.settle(settlement, now)

    def remove_member(self, group: Group, member_id: int, has_said_goodbye: bool, now: float) -> None:
        if (member := group.dispatcher.members.get(member_id)) is None:
            return
        group.dispatcher.remove(member, has_said_goodbye)
        group.wake()
        is_replaced = any(each.client == member.client for each in group.dispatcher.members.values())
        if member.session_expiry and not is_replaced:
            group.absent[member.client] = now + member.session_expiry
        if group.dispatcher.members:
            return
        is_durable = not is_derived_id(group.id)
        if group.has_tried_messages or (is_durable and group.has_holes):
            self.keep_for_grace(group, now)
        if not group.is_needed(now) or not (group.name or is_durable):
            self.close(group, now)

    def keep_for_grace(self, group: Group, since: float) -> None:
        group.needed_until = max(group.needed_until, since + self._context.settings.grace)

    def dismiss(self, group: Group, now: float, keep: Membership | None = None) -> None:
        """Remove the group's members at this broker. Each client asks again, and hears if it cannot join."""
        for member in list(group.dispatcher.members.values()):
            if isinstance(membership := member.outlet, Membership) and membership is not keep:
                if membership.subscription.sink:
                    membership.session.close(Code.UNAVAILABLE, now)
                self._subscriptions.remove(membership.subscription, now)

    def release_durable(self, durable: str, takes_over: bool, now: float) -> None:
        """Close the group that has this durable subscription, unless members still share it."""
        if group := self.by_id.get(durable):
            is_in_use = group.source.is_responsive(now) if group.name else not takes_over
            if not group.dispatcher.members or not is_in_use:
                self.dismiss(group, now)
                self.close(group, now)

    def close(self, group: Group, now: float) -> None:
        if self.by_id.get(group.id) is not group:
            return
        if group.subscription.is_open:
            self._commit(group)
            for batch in group.source.batches.values():  # A durable one keeps these for its next client.
                if isinstance(batch.item, GapNotice) and not batch.item.log:
                    group.subscription.report_gap(batch.topic.name, batch.item)
            self._subscriptions.remove(group.subscription, now)
        del self.by_id[group.id]
        self.busy.pop(group, None)
        group.source.close()
        if group.subscription.is_durable and is_derived_id(group.id):
            self.log.offsets.delete(group.id)

    def advance(self, now: float) -> None:
        while self.busy:
            group, _ = self.busy.popitem()
            if self.by_id.get(group.id) is group:
                group.dispatcher.dispatch(now)
                self._commit(group)

    def review(self, now: float) -> None:
        for group in list(self.by_id.values()):
            is_over = not group.dispatcher.members and not group.is_needed(now)
            if is_over or not group.subscription.is_open:  # A ring may have ended its source.
                self.dismiss(group, now)
                self.close(group, now)
            else:
                self._discard_moved_topics(group, now)
                group.dispatcher.review(now)
                self._warn_if_full(group, now)
                if group.source.active or group.source.advanced:
                    group.wake()

    def status_rows(self) -> Iterator[dict[str, Any]]:
        for group in list(self.by_id.values()):
            members = group.dispatcher.members.values()
            yield {
                "name": group.name or None,
                "durable": None if is_derived_id(group.id) else group.id,
                "patterns": list(group.subscription.patterns),
                "order": "topic" if group.dispatcher.is_ordered else None,
                "pending": sum(len(each.messages) for each in group.source.batches.values()),
                "redelivered": group.dispatcher.redelivered,
                "members": [{"client": each.client, "unacked": len(each.held)} for each in members],
            }

    def _discard_moved_topics(self, group: Group, now: float) -> None:
        """Leave a topic to its new owner in a ring, which reads it again from the committed offset."""
        if self.log.is_replicated and group.subscription.is_durable:
            for topic in list(group.source.topics.values()):
                if topic.has_offsets and not self.log.is_open(topic.name):
                    group.dispatcher.discard(topic, now)

    def _warn_if_full(self, group: Group, now: float) -> None:
        has_idle_member = any(not each.held for each in group.dispatcher.members.values())
        if group.source.is_full and has_idle_member and now >= group.warned_at + WARNING_INTERVAL:
            group.warned_at = now
            text = "%r is full of failing messages, and gets no new ones; give it a dead_letter topic"
            self._context.logger.warning(text, group.session.name)

    def _wake(self, group_id: str) -> None:
        if (group := self.by_id.get(group_id)) and group.source.active:
            group.wake()

    def _on_left(self, membership: Membership, now: float) -> None:
        del self.memberships[membership.subscription]
        session = membership.session
        has_said_goodbye = session.sink is not None or session.end_reason in ("closed", "failed")
        has_ended_well = has_said_goodbye and session.end_reason != "failed"
        if group := self.by_id.get(membership.group_id):
            if not has_ended_well and is_derived_id(group.id):
                self.keep_for_grace(group, min(now, session.away_at))
            self.remove_member(group, membership.id, has_said_goodbye, now)
        if membership.relay:
            membership.relay.leave(has_ended_well, now)

    def _commit(self, group: Group) -> None:
        """Commit the topics that have advanced. One that a ring is handing over waits for a later review."""
        source, placement = group.source, self._context.placement
        for topic in list(source.advanced):
            if group.subscription.is_durable and placement.owns(topic.name):
                if placement.unavailable_reason(topic.name):
                    continue
                if offset := topic.acknowledged_offset:
                    self.log.offsets.commit(Consumed(0, 0, group.id, [offset]))
            del source.advanced[topic]
            source.forget_if_idle(topic)
