"""The table of subscriptions: finds those that want a batch, and puts it into their queues."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import inf
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.cluster import SubscriptionEvent
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.log.history import Search
from pubsub_udp.broker.log.message_log import MessageLog, OnFound
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Backlog, Subscription
from pubsub_udp.broker.topics import Topics
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import FilterGroup, SubscriptionIndex
from pubsub_udp.matching.names import spans_owners
from pubsub_udp.wire.control import TRACE_TOPIC, GapNotice, GapReason, Subscribe

FEW_SUBSCRIPTIONS: Final = 8
CACHED_TOPICS: Final = 20_000  # The matching subscriptions of so many topics are remembered.


class Subscriptions:
    def __init__(self, context: Context, topics: Topics, log: MessageLog) -> None:
        self.by_session: dict[Session, dict[int, Subscription]] = {}  # then by the client's number for it
        self.pattern_counts: Counter[Session] = Counter()
        self.backlog = Backlog(context.settings, context.limits, context.logger)
        self._context = context
        self._idle = topics.idle
        self._log = log
        self._index: SubscriptionIndex[Subscription] = SubscriptionIndex()
        self._groups: dict[str, list[FilterGroup[Subscription]]] = {}  # This caches the index's answers.
        self._groups_version = -1

    def __iter__(self) -> Iterator[Subscription]:
        for by_number in self.by_session.values():
            yield from by_number.values()

    def of(self, session: Session) -> dict[int, Subscription]:
        return self.by_session.get(session, {})

    def to(self, topic: str) -> Iterable[Subscription]:
        return {each: None for group in self._index.groups_for(topic) for each in group}

    def is_subscribed(self, client: str, topic: str) -> bool:
        session = self._context.sessions.get(client)
        own = self.of(session) if session else {}
        if len(own) <= FEW_SUBSCRIPTIONS:
            return any(each.addressee and each.includes(topic) for each in own.values())
        return any(each.addressee == client for group in self._index.groups_for(topic) for each in group)

    def add(
        self,
        session: Session,
        request: Subscribe,
        where: Filter,
        now: float,
        backlog: Backlog | None = None,
        is_member: bool = False,
    ) -> Subscription:
        """Add a subscription. With a `backlog` of its own, it is outside the broker's limits for queues."""
        subscription = Subscription(session, request, where, backlog or self.backlog, now)
        subscription.is_member = is_member
        subscription.attach()
        self.by_session.setdefault(session, {})[subscription.number] = subscription
        self._enter(subscription, True)
        return subscription

    def remove(self, subscription: Subscription, now: float) -> None:
        session = subscription.session
        del self.by_session[session][subscription.number]
        self._enter(subscription, False)
        if not self.by_session[session]:
            del self.by_session[session], self.pattern_counts[session]
        self._context.jobs.cancel(subscription)
        self._log.offsets.detach(subscription, now)
        subscription.close(now)

    def deliver(
        self,
        topic: str,
        batch: Batch,
        now: float,
        receipt: Receipt | None = None,
        accepts: Callable[[Subscription], bool] | None = None,
    ) -> bool:
        """Queue the batch for this broker's subscribers, and return whether any of them wants it."""
        recipient, is_wanted = batch.head.handling.recipient, False
        if batch.head.handling.dropped:
            self._report_spool_gap_to_filtered(topic, batch)
        for subscription, parts in self.match(topic, batch).items():
            if recipient not in (None, subscription.addressee) or (accepts and not accepts(subscription)):
                continue
            is_wanted = True
            if subscription.is_durable and batch.log_id:
                continue  # It reads the batch from the log, once that is safely kept.
            for part in parts:
                subscription.put_live(topic, part, now)
                if self._context.trace.watchers:
                    self._context.trace.note_batch("delivered", topic, part, to=subscription.client)
            if receipt and subscription.holds_back(now):
                receipt.hold()
                subscription.call_when_relieved(receipt.release, now)
        return is_wanted

    def _report_spool_gap_to_filtered(self, topic: str, batch: Batch) -> None:
        """Give a gap without a count, since nobody knows how many of the dropped messages matched a filter.

        Other subscriptions read the count in the batch.
        """
        recipient, registry = batch.head.handling.recipient, self._log.offsets.registry
        gap = GapNotice(GapReason.SPOOL, publisher=batch.head.publisher)
        for subscription in self.to(topic):
            if subscription.where and recipient in (None, subscription.addressee):
                subscription.report_gap(topic, gap, batch.nice)
        for each in registry.including(topic):
            if each.where and not each.subscription and recipient in (None, each.client):
                registry.report_gap(each, GapReason.SPOOL)

    def match(self, topic: str, batch: Batch) -> dict[Subscription, list[Batch]]:
        """Return the subscriptions that want some of the batch, each with its parts of it."""
        groups, whole = self.groups_for(topic), [batch]
        if len(batch.body) > self.backlog.largest_batch:  # Otherwise each queue would cut it for itself.
            whole = OpenedBatch(batch).cut_to(self.backlog.largest_batch)
        matches = {subscription: whole for group in groups for subscription in group.unfiltered}
        if filtering := [group for group in groups if group.has_filters]:
            opened = OpenedBatch(batch)
            positions: dict[Subscription, dict[int, None]] = {}  # A message may match by several patterns.
            for position, attributes in enumerate(opened.attributes):
                for group in filtering:
                    for subscription in group.filtered(attributes):
                        positions.setdefault(subscription, {})[position] = None
            matches |= {each: opened.parts(wanted, filtered=True) for each, wanted in positions.items()}
        return matches

    def groups_for(self, topic: str) -> list[FilterGroup[Subscription]]:
        if self._groups_version != self._index.version or len(self._groups) > CACHED_TOPICS:
            self._groups, self._groups_version = {}, self._index.version
        if (groups := self._groups.get(topic)) is None:
            groups = self._groups[topic] = self._index.groups_for(topic)
        return groups

    def send_past(self, subscription: Subscription, search: Search, put: OnFound | None = None) -> None:
        """Give the subscription what the search finds, and hold back its live messages until then."""
        subscription.await_history()
        put = put or partial(subscription.put, is_history=True)
        self._log.run_search(subscription, search, put, subscription.go_live)

    def send_retained(self, subscription: Subscription, search: Search, may_overtake: bool = False) -> None:
        """Give the subscription the retained messages that the search finds, ahead of its live ones.

        A message that it is about to get live is left out. With `may_overtake`, the copies have come from
        other brokers, so the same messages may still be on their way as live ones.
        """
        waiting = subscription.first_waiting_indices()

        def put(topic: str, copy: Batch, now: float) -> None:
            is_coming = waiting.get(copy.head.stream, inf) <= copy.head.last
            if not is_coming and OpenedBatch(copy).positions_matching(subscription.where):
                subscription.put_retained(topic, copy, now, may_overtake)

        self.send_past(subscription, search, put)

    def _enter(self, subscription: Subscription, present: bool) -> None:
        """Add the subscription's patterns to the index and the counts, or take them out."""
        sign, where = 1 if present else -1, subscription.where
        self.pattern_counts[subscription.session] += sign * len(subscription.patterns)
        if subscription.is_member:
            return
        self._context.trace.watchers += sign * (TRACE_TOPIC in subscription.patterns)
        for pattern in subscription.patterns:
            (self._index.add if present else self._index.remove)(pattern, where, subscription)
            self._context.events.notify(SubscriptionEvent(subscription.client, pattern, where, present))
            if not spans_owners(pattern):
                (self._idle.hold if present else self._idle.release)(pattern)
