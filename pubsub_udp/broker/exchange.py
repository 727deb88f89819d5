"""The topics, and the way of a batch from its publisher to the queues of those who want it."""

from collections.abc import Iterable
from typing import Protocol

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.replay import ReplayBuffer
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.broker.subscription import Backlog, Subscription
from pubsub_udp.matching.names import has_wildcard
from pubsub_udp.matching.patterns import PatternIndex
from pubsub_udp.transport.cursors import Cursors
from pubsub_udp.wire.control import Code, Cursor


class Tap(Protocol):
    """A receiver outside the reliable transport. It names one topic, and never holds a publisher back."""

    def put(self, topic: str, batch: Batch, now: float) -> None: ...

    def topic_dropped(self, topic: str) -> None: ...


class Topic:
    __slots__ = ("index_version", "name", "published", "subscriptions", "taps")

    def __init__(self, name: str) -> None:
        self.name = name
        self.published = 0
        self.taps: dict[Tap, None] = {}
        self.subscriptions: list[Subscription] = []  # a cache, good for `index_version`
        self.index_version = -1


class Exchange:
    def __init__(self, settings: BrokerSettings) -> None:
        self.settings = settings
        self.accepting = True
        self.topics: dict[str, Topic] = {}
        self.backlog = Backlog(settings)
        self.cursors = Cursors()
        self._replay = ReplayBuffer(settings.replay_bytes, settings.replay_time)
        self._index: PatternIndex[Subscription] = PatternIndex()
        self._index_version = 0

    def create(self, name: str) -> Code:
        if name in self.topics:
            return Code.ALREADY_EXISTS
        if len(self.topics) >= self.settings.max_topics:
            return Code.LIMIT
        self.topics[name] = Topic(name)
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
        for subscription in self.subscriptions_of(topic):
            subscription.tell_dropped(name)
        for tap in topic.taps:
            tap.topic_dropped(name)
        return Code.OK

    def subscriptions_of(self, topic: Topic) -> list[Subscription]:
        if topic.index_version != self._index_version:
            topic.subscriptions = self._index.matching(topic.name)
            topic.index_version = self._index_version
        return topic.subscriptions

    def subscribe(self, subscription: Subscription) -> None:
        for pattern in subscription.patterns:
            self._index.add(pattern, subscription)
        self._index_version += 1

    def unsubscribe(self, subscription: Subscription, now: float) -> None:
        for pattern in subscription.patterns:
            self._index.remove(pattern, subscription)
        self._index_version += 1
        subscription.close(now)

    def replay(self, subscription: Subscription, since: float, cursors: Iterable[Cursor], now: float) -> None:
        reached = {cursor.stream: cursor.reached for cursor in cursors}
        names: Iterable[str] = subscription.patterns
        if any(map(has_wildcard, names)):
            names = [name for name in self._replay.topics if subscription in self._index.matching(name)]
        for name in names:
            for batch in self._replay.since(name, since):
                if batch.head.last > reached.get(batch.head.stream, 0):
                    subscription.put(name, batch, now)

    def publish(self, topic: Topic, batch: Batch, now: float) -> None:
        topic.published += batch.head.last - batch.head.first + 1
        self._replay.add(topic.name, batch)
        for subscription in self.subscriptions_of(topic):
            subscription.put(topic.name, batch, now)
        for tap in topic.taps:
            tap.put(topic.name, batch, now)

    def review(self, now: float) -> None:
        self._replay.expire(now)
        for subscription in list(self.backlog.subscriptions):
            subscription.review(now)
