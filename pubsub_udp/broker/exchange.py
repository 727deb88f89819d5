"""The topics, and the way of a batch from its publisher to the queues of those who want it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final, Protocol

from msgspec import Struct

from pubsub_udp.broker.advertisements import IMPLICIT, Advertisement, Advertisements
from pubsub_udp.broker.answer import DONE, Answer
from pubsub_udp.broker.background import BackgroundJobs, OnFound, Work
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.cluster import Federation
from pubsub_udp.broker.idle_topics import IdleTopics
from pubsub_udp.broker.limits import Limits, Quota
from pubsub_udp.broker.log.batch_queue import QueuedBatch
from pubsub_udp.broker.log.history import History, Step, look_up
from pubsub_udp.broker.log.replay import ReplayBuffer, replay
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.broker.subscription import Backlog, Subscription
from pubsub_udp.broker.trace import Trace
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import FilterGroup, SubscriptionIndex
from pubsub_udp.matching.names import spans_owners
from pubsub_udp.transport.cursors import Cursors, Position
from pubsub_udp.wire.control import TRACE_TOPIC, Code, Cursor, GapNotice, GapReason
from pubsub_udp.wire.topic_state import TopicState

if TYPE_CHECKING:
    from pubsub_udp.broker.log.message_log import MessageLog

FEW_SUBSCRIPTIONS: Final = 8
CACHED_TOPICS: Final = 20_000  # whose matching subscriptions are remembered
EXPIRY_WORK: Final = 10  # removing a topic, and telling others, takes as long as so many rows of a table


class Tap(Protocol):
    """A receiver outside the reliable transport. It names one topic, and never holds a publisher back."""

    def put(self, topic: str, batch: Batch, now: float) -> None: ...

    def topic_dropped(self, topic: str) -> None: ...


class Topic(Struct, gc=False, eq=False):
    """The garbage collector does not visit topics, so none may refer to anything that refers back to it."""

    name: str
    history: int
    origin: TopicState = TopicState.CREATED
    creator: Quota | None = None
    published: int = 0
    suppressed: int = 0  # messages of publishers that did not own it
    has_taps: bool = False


class Exchange:
    journal: "MessageLog | None" = None

    def __init__(self, settings: BrokerSettings) -> None:
        self.settings = settings
        self.federation = Federation(self)
        self.accepting = True
        self.published = 0
        self.topics: dict[str, Topic] = {}
        self.taps: dict[str, dict[Tap, None]] = {}  # by topic
        self.subscriptions: dict[str, dict[int, Subscription]] = {}  # by client and number
        self.advertisements = Advertisements(self._on_advertisement)
        self.patterns: Counter[str] = Counter()  # by client
        self.limits = Limits(settings)
        self.backlog = Backlog(settings, self.limits)
        self.cursors = Cursors(Position, settings.max_streams)
        self.history = History(settings.history_bytes, settings.total_history_bytes)
        self.history.on_evicted = self._on_history_evicted
        self.idle = IdleTopics(settings.grace, self.topics, self._is_needed, self.advertisements.publishers)
        self.lookups = BackgroundJobs()
        self.trace = Trace()
        self.replay_buffer = ReplayBuffer(settings.replay_bytes, settings.replay_time)
        self._index: SubscriptionIndex[Subscription] = SubscriptionIndex()
        self._groups: dict[str, list[FilterGroup[Subscription]]] = {}  # a cache, good for `_groups_version`
        self._groups_version = -1

    def topic(self, name: str) -> Topic:
        """One that is not in the table, if need be."""
        return self.topics.get(name) or Topic(name, 0)

    def create(
        self,
        name: str,
        history: int | None = None,
        creator: Quota | None = None,
        origin: TopicState = TopicState.CREATED,
    ) -> Answer:
        """Carry out the wish of a client here, and tell the other brokers what has changed."""
        known = self.topics.get(name)
        if known is None and creator and (refusal := self._make_room(creator, True)):
            return refusal
        if known is None and (refusal := self._make_room(None, True)):
            return refusal
        if known is None or history is not None or origin < known.origin:
            self._put_topic(name, history, origin, creator)
            self.federation.on_topic(name, history, origin)
        return (Code.ALREADY_EXISTS, "") if known else DONE

    def learn_topic(self, name: str, history: int | None, origin: TopicState) -> None:
        """Enter what another broker has told of a topic, unless the table is full of topics in use."""
        is_new = name not in self.topics
        # Evicting what another broker has just objected to would start an exchange without end.
        refusal = self._make_room(None, takes_recent=False) if is_new else None
        if refusal is None:
            self._put_topic(name, history, origin, None)
            if is_new and origin == TopicState.SUBSCRIBED:
                self.idle.leave_expiry_to_others(name)

    def _put_topic(self, name: str, history: int | None, origin: TopicState, creator: Quota | None) -> None:
        """A depth of history applies also to a topic that exists, since first use may have created it."""
        if name not in self.topics:
            self.restore_topic(name, history, origin)
            if creator:
                self.topics[name].creator = creator
                creator.topics += 1
        topic = self.topics[name]
        topic.origin = min(origin, topic.origin)
        if history is not None:
            topic.history = history
            self.history.trim(name, history)
        self._note_topic(name, history, topic.origin)
        self.idle.touch(name)

    def _make_room(self, creator: Quota | None, takes_recent: bool) -> Answer | None:
        """Evict an idle topic if the client's topics, or all, are at their limit. Refuse if none is idle."""
        setting, count = (
            ("max_client_topics", creator.topics) if creator else ("max_topics", len(self.topics))
        )
        refusal = self.limits.refusal(setting, count + 1)
        if refusal and (idle := self.idle.next_to_evict(creator, takes_recent)) is not None:
            self.remove_idle_topic(idle)
            self.federation.on_topic(idle, None, TopicState.EVICTED)
            return None
        return refusal

    def remove_idle_topic(self, name: str) -> None:
        """Nobody gets a gap, since nothing is lost: what is queued stays, and the next use makes it again."""
        self.forget_topic(name)
        self._note_topic(name, None, TopicState.EVICTED)

    def _expire_topics(self) -> Work[None]:
        while (name := self.idle.next_to_expire()) is not None:
            self.remove_idle_topic(name)
            self.federation.on_topic(name, None, TopicState.EXPIRED)
            yield EXPIRY_WORK

    def _is_needed(self, name: str) -> bool:
        if name in self.history.topics or name in self.taps:
            return True
        return self.journal is not None and self.journal.is_needed(name)

    def _on_history_evicted(self, name: str) -> None:
        self.idle.consider(name)
        if self.journal:
            self.journal.on_history_evicted(name)

    def _on_advertisement(
        self, member: Member, topic: str, advertisement: Advertisement, present: bool
    ) -> None:
        self.federation.on_advertisement(member, topic, advertisement, present)
        if advertisement is not IMPLICIT:
            (self.idle.hold if present else self.idle.release)(topic)
        elif not present:
            self.idle.touch(topic)

    def restore_topic(self, name: str, history: int | None, origin: TopicState) -> None:
        self.topics[name] = Topic(name, self.settings.history if history is None else history, origin)

    def forget_topic(self, name: str) -> None:
        self.idle.forget(name)
        self.taps.pop(name, None)
        if (topic := self.topics.pop(name, None)) and topic.creator:
            topic.creator.topics -= 1
        self.history.trim(name, 0)

    def obstacle(self, topic: str | None) -> str | None:
        """Why the topic, or one of all that this broker has, cannot be used at present."""
        return self.federation.obstacle(topic) or (self.journal.obstacle(topic) if self.journal else None)

    def obstacle_to_batch(self, topic: str, size: int) -> str | None:
        return self.obstacle(topic) or (self.journal.shortage(topic, size) if self.journal else None)

    def obstacle_to_bookkeeping(self, topic: str | None) -> str | None:
        """Return why a new topic or a new durable subscription cannot be kept at present, or None."""
        if self.journal is None:
            return None
        return (
            self.journal.health.trouble
            if self.journal.disk.problem
            else self.journal.bookkeeping_shortage(topic)
        )

    def when_kept(self, then: Callable[[int, float], None], now: float) -> None:
        """`then` gets OK once all changes so far are kept, or UNAVAILABLE."""
        if self.journal:
            self.journal.commits.when_all_kept(then, now)
        else:
            then(Code.OK, now)

    def _note_topic(self, name: str, history: int | None, state: TopicState) -> None:
        if self.journal:
            self.journal.on_topic(name, history, state)

    def use(
        self, name: str, creator: Quota | None = None, origin: TopicState = TopicState.PUBLISHED
    ) -> Answer:
        """DONE if the topic exists, or has now been created on first use."""
        if topic := self.topics.get(name):
            if origin < topic.origin:
                self.create(name, None, None, origin)
            return DONE
        if self.settings.strict_topics:
            return Code.NO_SUCH_TOPIC, name
        return self.create(name, None, creator, origin)

    def drop(self, name: str) -> Code:
        if name not in self.topics:
            return Code.NO_SUCH_TOPIC
        self.remove_topic(name)
        self.federation.on_topic(name, None, TopicState.DROPPED)
        return Code.OK

    def remove_topic(self, name: str) -> None:
        for subscription in self.subscriptions_to(name):
            subscription.tell(name, GapNotice(GapReason.TOPIC_DROPPED))
        for member in self.advertisements.by_member:
            self.advertisements.withdraw_implicit(member, name)
        for tap in self.taps.get(name, ()):
            tap.topic_dropped(name)
        self.forget_topic(name)
        self._note_topic(name, None, TopicState.DROPPED)

    def subscriptions_to(self, topic: str) -> Iterable[Subscription]:
        return dict.fromkeys(each for group in self._index.groups_for(topic) for each in group)

    def groups_of(self, topic: Topic) -> list[FilterGroup[Subscription]]:
        if self._groups_version != self._index.version or len(self._groups) > CACHED_TOPICS:
            self._groups, self._groups_version = {}, self._index.version
        if (groups := self._groups.get(topic.name)) is None:
            groups = self._groups[topic.name] = self._index.groups_for(topic.name)
        return groups

    def add_tap(self, topic: str, tap: Tap) -> None:
        self.taps.setdefault(topic, {})[tap] = None
        self.topics[topic].has_taps = True

    def remove_tap(self, topic: str, tap: Tap) -> None:
        del self.taps[topic][tap]
        if not self.taps[topic]:
            del self.taps[topic]
            self.topics[topic].has_taps = False
        self.idle.touch(topic)

    def is_subscribed(self, client: str, topic: str) -> bool:
        own = self.subscriptions.get(client, {})
        if len(own) <= FEW_SUBSCRIPTIONS:
            return any(each.includes(topic) for each in own.values())
        return any(each.client == client for group in self._index.groups_for(topic) for each in group)

    def subscribe(self, subscription: Subscription) -> None:
        self.subscriptions.setdefault(subscription.client, {})[subscription.number] = subscription
        self.patterns[subscription.client] += len(subscription.patterns)
        self.trace.watchers += TRACE_TOPIC in subscription.patterns
        for pattern in subscription.patterns:
            self._index.add(pattern, subscription.where, subscription)
            self.federation.on_subscription(subscription.client, pattern, subscription.where, True)
            if not spans_owners(pattern):
                self.idle.hold(pattern)

    def unsubscribe(self, subscription: Subscription, now: float) -> None:
        del self.subscriptions[subscription.client][subscription.number]
        self.patterns[subscription.client] -= len(subscription.patterns)
        if not self.subscriptions[subscription.client]:
            del self.subscriptions[subscription.client], self.patterns[subscription.client]
        self.trace.watchers -= TRACE_TOPIC in subscription.patterns
        for pattern in subscription.patterns:
            self._index.remove(pattern, subscription.where, subscription)
            self.federation.on_subscription(subscription.client, pattern, subscription.where, False)
            if not spans_owners(pattern):
                self.idle.release(pattern)
        self.lookups.cancel(subscription)
        if self.journal:
            self.journal.subscribers.detach(subscription, now)
        subscription.close(now)

    def recall(
        self, wish: Selector, history: int, standing_us: int, cursors: Iterable[Cursor], now: float
    ) -> Iterator[Step]:
        """From what is kept at this moment: a replay for a subscription that stood before, else history."""
        if standing_us:
            since = now - standing_us / 1e6
            recent = [
                (name, self.replay_buffer.since(name, since))
                for name in wish.among(self.replay_buffer.topics)
            ]
            return replay(recent, wish, cursors)
        names = [name for name in wish.among(self.history.topics) if name in self.history.topics]
        kept = [(name, self.history.batches(name), self.topics[name].history) for name in names]
        return look_up(kept, wish.where, history)

    def send_recalled(
        self, subscription: Subscription, steps: Iterator[Step], put: OnFound | None = None
    ) -> None:
        subscription.await_history()
        put = put or partial(subscription.put_from_log, is_history=True)
        self.lookups.start(subscription, steps, put, subscription.go_live)

    def publish(
        self,
        topic: Topic,
        batch: Batch,
        now: float,
        advertised: Sequence[Filter] = IMPLICIT.filters,
        receipt: Receipt | None = None,
    ) -> None:
        """For this broker's own publishers. Without a receipt, nothing holds the publisher back."""
        topic.published += batch.head.messages
        self.published += batch.head.messages
        is_in_history = False
        if self.journal:
            is_in_history = batch.head.last <= self.journal.reached(topic.name, batch.head.stream)
            batch = self.journal.append(topic.name, batch, True, receipt)
        queued = QueuedBatch.of(batch)
        self.replay_buffer.add(topic.name, queued)
        if topic.history and not queued.is_addressed and not is_in_history:
            self.history.add(topic.name, queued, topic.history)
        self.idle.on_published(topic.name)
        if self.federation.route(topic, batch, advertised, receipt, now):
            return
        if not self.deliver(topic, batch, now, receipt):
            # The log may keep it for one that is away.
            why = "no subscriber that is here matches" if self.journal else "no subscription matches"
            self.note("dropped", topic.name, batch, why=why)

    def deliver(
        self,
        topic: Topic,
        batch: Batch,
        now: float,
        receipt: Receipt | None = None,
        accepts: Callable[[Subscription], bool] | None = None,
    ) -> bool:
        """To this broker's own subscribers. Returns whether any got it."""
        if self.journal and not batch.log:
            batch = self.journal.append(topic.name, batch, False, receipt)
        recipient = batch.head.handling.recipient
        taps = self.taps[topic.name] if topic.has_taps and recipient is None else ()
        for tap in taps:
            tap.put(topic.name, batch, now)
        delivered = bool(taps)
        for subscription, parts in self.share_out(topic, batch).items():
            if recipient not in (None, subscription.client) or (accepts and not accepts(subscription)):
                continue
            delivered = True
            if subscription.is_durable and batch.log:
                continue  # it reads the log
            for part in parts:
                subscription.put(topic.name, part, now)
                if self.trace.watchers:
                    self.note("delivered", topic.name, part, to=subscription.client)
            if receipt and subscription.holds_back(now):
                receipt.hold()
                subscription.call_when_relieved(receipt.release, now)
        return delivered

    def note(self, action: str, topic: str, batch: Batch, **details: object) -> None:
        if self.trace.watchers and topic != TRACE_TOPIC:
            head = batch.head
            indices = {"client": head.publisher, "first": head.first, "last": head.last}
            self.trace.note(action, "publication", topic, **indices, **details)

    def is_wanted_here(self, topic: str, batch: Batch) -> bool:
        return topic in self.taps or bool(self.share_out(self.topic(topic), batch))

    def share_out(self, topic: Topic, batch: Batch) -> dict[Subscription, list[Batch]]:
        groups, whole = self.groups_of(topic), [batch]
        if len(batch.body) > self.backlog.largest_batch:  # or each queue would cut it for itself
            whole = OpenedBatch(batch).cut_to(self.backlog.largest_batch)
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
        self.idle.review(now)
        if self.idle.next_to_expire() is not None:
            self.lookups.run(self.idle, self._expire_topics(), lambda *_: None)
        self.replay_buffer.expire(now)
        for subscription in list(self.backlog.subscriptions):
            subscription.review(now)
