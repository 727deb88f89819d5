"""The topics, and the way of a batch from its publisher to the queues of those who want it."""

from collections.abc import Iterable, Iterator
from typing import Final, Protocol

from pubsub_udp.broker.advertisements import Advertisements
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.history import History, Step, look_up
from pubsub_udp.broker.replay import ReplayBuffer
from pubsub_udp.broker.selection import OpenedBatch
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.broker.subscription import Backlog, Subscription
from pubsub_udp.matching.index import FilterGroup, SubscriptionIndex
from pubsub_udp.transport.cursors import Cursors
from pubsub_udp.wire.control import Code, Cursor

FEW_SUBSCRIPTIONS: Final = 8
LOOKUP_SLICE: Final = 1000  # messages


class Tap(Protocol):
    """A receiver outside the reliable transport. It names one topic, and never holds a publisher back."""

    def put(self, topic: str, batch: Batch, now: float) -> None: ...

    def topic_dropped(self, topic: str) -> None: ...


class Topic:
    __slots__ = ("groups", "history", "index_version", "name", "published", "suppressed", "taps")

    def __init__(self, name: str, history: int) -> None:
        self.name = name
        self.history = history
        self.published = 0
        self.suppressed = 0  # messages of publishers that did not own it
        self.taps: dict[Tap, None] = {}
        self.groups: list[FilterGroup[Subscription]] = []  # a cache, good for `index_version`
        self.index_version = -1


class Exchange:
    def __init__(self, settings: BrokerSettings) -> None:
        self.settings = settings
        self.accepting = True
        self.published = 0
        self.topics: dict[str, Topic] = {}
        self.subscriptions: dict[str, dict[int, Subscription]] = {}  # by client and number
        self.advertisements = Advertisements()
        self.backlog = Backlog(settings)
        self.cursors = Cursors()
        self.history = History(settings.history_bytes, settings.total_history_bytes)
        self.lookups: dict[Subscription, Iterator[Step]] = {}  # of history; they take turns
        self._replay = ReplayBuffer(settings.replay_bytes, settings.replay_time)
        self._index: SubscriptionIndex[Subscription] = SubscriptionIndex()

    def create(self, name: str, history: int | None = None) -> Code:
        """A depth of history applies also to a topic that exists, since first use may have created it."""
        if topic := self.topics.get(name):
            if history is not None:
                topic.history = history
                self.history.trim(name, history)
            return Code.ALREADY_EXISTS
        if len(self.topics) >= self.settings.max_topics:
            return Code.LIMIT
        self.topics[name] = Topic(name, self.settings.history if history is None else history)
        return Code.OK

    def use(self, name: str) -> Code:
        """OK if the topic exists, or has now been created on first use."""
        if name in self.topics:
            return Code.OK
        return Code.NO_SUCH_TOPIC if self.settings.strict_topics else self.create(name)

    def drop(self, name: str) -> Code:
        topic = self.topics.pop(name, None)
        if topic is None:
            return Code.NO_SUCH_TOPIC
        self.history.trim(name, 0)
        for member in self.advertisements.by_member:
            self.advertisements.withdraw_implicit(member, name)
        for subscription in dict.fromkeys(each for group in self.groups_of(topic) for each in group):
            subscription.tell_dropped(name)
        for tap in topic.taps:
            tap.topic_dropped(name)
        return Code.OK

    def groups_of(self, topic: Topic) -> list[FilterGroup[Subscription]]:
        if topic.index_version != self._index.version:
            topic.groups = self._index.groups_for(topic.name)
            topic.index_version = self._index.version
        return topic.groups

    def is_subscribed(self, client: str, topic: str) -> bool:
        own = self.subscriptions.get(client, {})
        if len(own) <= FEW_SUBSCRIPTIONS:
            return any(each.includes(topic) for each in own.values())
        return any(each.client == client for group in self._index.groups_for(topic) for each in group)

    def subscribe(self, subscription: Subscription) -> None:
        self.subscriptions.setdefault(subscription.client, {})[subscription.number] = subscription
        for pattern in subscription.patterns:
            self._index.add(pattern, subscription.where, subscription)

    def unsubscribe(self, subscription: Subscription, now: float) -> None:
        del self.subscriptions[subscription.client][subscription.number]
        if not self.subscriptions[subscription.client]:
            del self.subscriptions[subscription.client]
        for pattern in subscription.patterns:
            self._index.remove(pattern, subscription.where, subscription)
        self.lookups.pop(subscription, None)
        subscription.close(now)

    def send_history(self, subscription: Subscription, count: int) -> None:
        names = [name for name in subscription.among(self.history.topics) if name in self.history.topics]
        kept = [(name, self.history.batches(name), self.topics[name].history) for name in names]
        subscription.await_history()
        self.lookups[subscription] = look_up(kept, subscription.where, count)

    def continue_lookups(self, now: float) -> None:
        """A slice of work at a time, so that a long history stops nobody else."""
        if not self.lookups:
            return
        subscription = next(iter(self.lookups))
        steps, budget = self.lookups.pop(subscription), LOOKUP_SLICE
        for work, found in steps:
            if found:
                subscription.put(*found, now, is_history=True)
            budget -= work
            if budget <= 0:
                self.lookups[subscription] = steps
                return
        subscription.go_live()

    def replay(self, subscription: Subscription, since: float, cursors: Iterable[Cursor], now: float) -> None:
        reached = {cursor.stream: cursor.reached for cursor in cursors}
        for name in subscription.among(self._replay.topics):
            for batch in self._replay.since(name, since):
                is_for_it = batch.head.handling.recipient in (None, subscription.client)
                if is_for_it and batch.head.last > reached.get(batch.head.stream, 0):
                    for part in OpenedBatch(batch).narrowed(subscription.where):
                        subscription.put(name, part, now)

    def publish(self, topic: Topic, batch: Batch, now: float) -> Iterable[Subscription]:
        """Returns the subscriptions that got any of it."""
        topic.published += batch.head.messages
        self.published += batch.head.messages
        self._replay.add(topic.name, batch)
        recipient = batch.head.handling.recipient
        shares = self._share_out(topic, batch)
        if recipient is not None:
            shares = {each: parts for each, parts in shares.items() if each.client == recipient}
        else:
            if topic.history:
                self.history.add(topic.name, batch, topic.history)
            for tap in topic.taps:
                tap.put(topic.name, batch, now)
        for subscription, parts in shares.items():
            for part in parts:
                subscription.put(topic.name, part, now)
        return shares

    def _share_out(self, topic: Topic, batch: Batch) -> dict[Subscription, list[Batch]]:
        groups, whole = self.groups_of(topic), [batch]
        shares = {subscription: whole for group in groups for subscription in group.unfiltered}
        if filtering := [group for group in groups if group.has_filters]:
            opened = OpenedBatch(batch)
            positions: dict[Subscription, dict[int, None]] = {}  # a message may match by several patterns
            for position, attributes in enumerate(opened.attributes):
                for group in filtering:
                    for subscription in group.filtered(attributes):
                        positions.setdefault(subscription, {})[position] = None
            shares |= {each: opened.parts(wanted, filtered=True) for each, wanted in positions.items()}
        return shares

    def review(self, now: float) -> None:
        self._replay.expire(now)
        for subscription in list(self.backlog.subscriptions):
            subscription.review(now)
