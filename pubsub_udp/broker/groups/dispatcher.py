"""Gives each of a group's messages to one member at a time, until one acknowledges it.

A pending message is always in exactly one place: it waits in its topic, a member holds it, or it is delayed
after a failure. It goes back when its member rejects it, lets its time run out, falls silent or leaves.
An acknowledgement counts from any member, even a late one, so that a slow job is not done for ever.

A member gets no more than its client asks for, and the least busy member is served first. With order by
topic, a topic's messages go to one member for as long as that holds any of them.

A message is given up only if it fails its last try alone, so never for the fault of another that came with
it. Last tries therefore go to a member that holds no other messages: one at first, and more at a time for as
long as they succeed. If one of several fails, that try does not count.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from heapq import heappop, heappush
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import Item
from pubsub_udp.broker.groups.member import Member
from pubsub_udp.broker.groups.pending import PendingMessage, PendingTopic
from pubsub_udp.broker.groups.source import Source
from pubsub_udp.wire.control import PACKED_DELIVERY_TAG, GapNotice, GapReason, MessageRange, MessageState

FIRST_PAUSE: Final = 0.125  # The pause after a rejection doubles from this, up to the member's time-out.
SETTLED_AT_ONCE: Final = 400_000  # No sound client names more, and any that are left out come again.
MAX_DOUBLINGS: Final = 32
MAX_DELIVERIES: Final = 0xFFFF_FFFF


class Dispatcher:
    def __init__(self, source: Source, is_ordered: bool) -> None:
        self.members: dict[int, Member] = {}
        self.is_ordered = is_ordered
        self.redelivered = 0
        self._source = source
        self._delayed: list[tuple[float, int, int, PendingMessage]] = []  # a heap, by when each is due
        self._turns = 0
        self._last_tries_at_once = 1
        source.has_listeners = lambda now: not all(each.outlet.is_away(now) for each in self.members.values())

    def remove(self, member: Member, has_said_goodbye: bool) -> None:
        """Take back all that the member holds. Only a goodbye proves which of it was never tried."""
        self._take_back_all(member, has_said_goodbye)
        del self.members[member.id]

    def settle(self, member: Member, prefetch: int, ranges: Iterable[MessageRange], now: float) -> None:
        member.prefetch = prefetch
        for state, message in self._messages_in(ranges):
            if state == MessageState.ACKNOWLEDGED:
                if holder := self.members.get(message.holder):
                    self._last_tries_at_once += holder.last_tries > 0
                    holder.release(message)
                self._source.remove(message)
            elif message.holder == member.id and state == MessageState.TAKEN:
                member.note_taken(message, now)
            elif message.holder == member.id and state == MessageState.REJECTED:
                self._fail(member, message)
                self._retry_later(message, member.ack_timeout, now)

    def discard(self, topic: PendingTopic, now: float) -> None:
        for message in topic.messages():
            if message.holder:
                self.members[message.holder].release(message)
        self._source.discard(topic, now)

    def review(self, now: float) -> None:
        for member in self.members.values():
            if member.outlet.is_away(now):
                self._take_back_all(member, False)
            while message := member.first_overdue(now):
                if not message.is_taken:  # Its application is stuck, and gets no more until it asks.
                    member.prefetch = 0
                self._take_back(member, message, True)
        while self._delayed and self._delayed[0][0] <= now:
            message = heappop(self._delayed)[3]
            message.batch.topic.delayed -= 1
            if not message.is_acknowledged:
                self._source.put_back(message)

    def dispatch(self, now: float) -> None:
        """Let the topics take turns, until no member has room or no topic can go on."""
        active = self._source.active
        ready = [each for each in self.members.values() if each.room > 0 and each.outlet.is_ready(now)]
        passed = 0  # So many topics in a row could not go on.
        drained_for: PendingTopic | None = None
        while ready and passed < len(active):
            topic = next(iter(active))
            active.move_to_end(topic)
            message = self._source.next_message(topic, now)
            members = self._eligible(topic, ready) if message else []
            takers = [each for each in members if message and self._room_for(message, each) > 0]
            if message and takers:
                member = min(takers, key=lambda each: (len(each.held), each.turn))
                share = -(-topic.waiting // len(takers))
                self._send(topic.take_run(min(self._room_for(message, member), share)), member, now)
                passed = 0
                if member.room <= 0 or not member.outlet.is_ready(now):
                    ready.remove(member)
                continue
            passed += topic in active
            awaits_idle_member = message and members and members[0].is_last_try(message)
            if awaits_idle_member and not (
                drained_for or any(each.last_tries for each in self.members.values())
            ):
                drained_for = topic  # One member gets nothing else, so that it will soon hold nothing.
                ready.remove(min(members, key=lambda each: len(each.held)))
        if drained_for and drained_for in active:
            active.move_to_end(drained_for, last=False)

    def _eligible(self, topic: PendingTopic, ready: list[Member]) -> list[Member]:
        if self.is_ordered and topic.delayed:
            return []
        if self.is_ordered and topic.held:
            return [each for each in ready if each.id == topic.last_holder]
        return ready

    def _room_for(self, message: PendingMessage, member: Member) -> int:
        if not member.is_last_try(message):
            return 0 if member.last_tries else member.room
        holds_others = member.held and not member.last_tries
        return 0 if holds_others else min(member.room, self._last_tries_at_once - member.last_tries)

    def _send(self, run: list[PendingMessage], member: Member, now: float) -> None:
        if run[0].deliveries:
            self._source.shrink(run[0].batch)
        self._turns = member.turn = self._turns + 1
        self.redelivered += len(run) if run[0].deliveries else 0
        member.hold(run, now)
        member.outlet.send(run[0].batch.topic.name, self._tagged(run, now), now)

    def _tagged(self, run: list[PendingMessage], now: float) -> Item:
        """Return the messages as a batch or gap that bears the number by which to acknowledge them."""
        batch, item = run[0].batch, run[0].batch.item
        if not isinstance(item, Batch):
            return GapNotice(item.reason, missed=item.missed, publisher=item.publisher, log=batch.number)
        part = batch.cut(run[0].index, len(run))
        if part.expires_at <= now:
            first, last, publisher = part.head.first, part.head.last, part.head.publisher
            return GapNotice(GapReason.EXPIRED, 0, first, last, len(run), publisher, log=batch.number)
        tag = PACKED_DELIVERY_TAG.pack(batch.number, min(run[0].deliveries, MAX_DELIVERIES))
        return replace(part, body=part.body + tag)

    def _messages_in(self, ranges: Iterable[MessageRange]) -> Iterator[tuple[int, PendingMessage]]:
        budget = SETTLED_AT_ONCE
        for number, first, count, state in ranges:
            if budget > 0 and (batch := self._source.batches.get(number)):
                indices = range(max(first, batch.indices.start), min(first + count, batch.indices.stop))
                budget -= len(indices)
                for index in indices:
                    if message := batch.messages.get(index):
                        yield state, message

    def _take_back_all(self, member: Member, has_reported: bool) -> None:
        for message in list(member.held):
            self._take_back(member, message, has_reported)

    def _take_back(self, member: Member, message: PendingMessage, has_reported: bool) -> None:
        """A client that dies may not have said what it took, so then every message counts as tried."""
        if has_reported and not message.is_taken:
            member.release(message)
            message.deliveries -= 1
        else:
            self._fail(member, message)
        self._source.put_back(message)

    def _fail(self, member: Member, message: PendingMessage) -> None:
        if member.last_tries:
            self._last_tries_at_once = 1
            message.deliveries -= member.last_tries > 1
        member.release(message)

    def _retry_later(self, message: PendingMessage, longest: float, now: float) -> None:
        """Retry once at once, and then after ever longer pauses, so that a failing message does not spin."""
        if message.deliveries <= 1:
            self._source.put_back(message)
            return
        pause = min(FIRST_PAUSE * 2 ** min(message.deliveries - 2, MAX_DOUBLINGS), longest)
        message.batch.topic.delayed += 1
        heappush(self._delayed, (now + pause, message.batch.number, message.index, message))
