"""Writes what the exchange does into the logs of the topics that this broker owns."""

from collections.abc import Callable
from itertools import islice
from random import Random
from typing import Any, Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.log.commits import CommitTracker
from pubsub_udp.broker.log.disk_space import footprint
from pubsub_udp.broker.log.health import NEARLY_FULL, StoreHealth
from pubsub_udp.broker.log.local_logs import LocalLogs
from pubsub_udp.broker.log.offsets import SubscriptionOffsets
from pubsub_udp.broker.log.opener import LogOpener
from pubsub_udp.broker.log.owned_log import OwnedLog
from pubsub_udp.broker.log.owned_logs import OwnedLogs
from pubsub_udp.broker.log.retention import Retention
from pubsub_udp.broker.log.storage import Contents, StorageQueue
from pubsub_udp.broker.log.topic_log import EVICTED_HISTORY, cursor_key
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.transport.node import Log as Logger
from pubsub_udp.wire.control import DEFAULT_HISTORY
from pubsub_udp.wire.copies import LogHead
from pubsub_udp.wire.topic_state import TopicState

LOGGED_AT_ONCE: Final = 1000


class MessageLog:
    def __init__(
        self, exchange: Exchange, contents: Contents, has_store: bool, random: Random, logger: Logger
    ) -> None:
        self.has_store = has_store
        self.tracks_all = True  # or only the durable subscriptions
        self.disk = StorageQueue(contents.space)
        self.disk.damage += contents.damage
        self.health = StoreHealth(self.disk, logger)
        self.logs = LocalLogs(exchange.settings, self.disk, contents)
        self.commits = CommitTracker(self.logs, self._on_kept)
        self.owned = OwnedLogs(self.logs.by_topic, self._touch)
        self.touched: dict[str, None] = {}  # topics whose places or start may have to move
        self.subscribers = SubscriptionOffsets(self, exchange, contents)
        self.retention = Retention(self, exchange)
        self.opener = LogOpener(self, exchange, contents)
        self.room_waiters: dict[Callable[[float], bool], None] = {}  # each is called until it returns False
        self._exchange = exchange
        self._random = random
        self._unlogged: dict[str, int | None] = {}  # topics whose logs wait for room, with their history
        self._now = 0.0

    @property
    def has_work(self) -> bool:
        return self.commits.has_work or self.subscribers.has_work or self.health.has_news

    def shortage(self, topic: str, size: int) -> str | None:
        """Return why a batch of this size cannot be written, here or by the topic's other holders."""
        needed = footprint(topic, size)
        if self.disk.problem:
            return self.health.trouble
        return (
            self.commits.copies.shortage(topic, needed)
            if self.disk.room.has_room_for(needed)
            else NEARLY_FULL
        )

    def bookkeeping_shortage(self, topic: str | None) -> str | None:
        """Return why not even a new topic, a new durable subscription or a will can be written, or None."""
        if self.disk.room.left_for_bookkeeping < 0:
            return NEARLY_FULL
        return None if topic is None else self.commits.copies.shortage(topic, None)

    def must_hold_back(self, topic: str, size: int) -> bool:
        """Return whether a batch from another broker of a network has to wait until the store has room."""
        return self.shortage(topic, size) is not None and self._is_awaited(topic)

    def obstacle(self, topic: str | None) -> str | None:
        """Return why the topic, or one of them all, cannot even be read at present."""
        owned = self.owned.active.get(topic or "")
        is_opening = self.opener.reading if topic is None else owned and not owned.has_history
        return "the broker is reading its store" if is_opening else None

    def suspend(self, now: float) -> None:
        """Stop writing to all logs, until each topic is opened again."""
        self.commits.abandon(now)
        self.logs.abandon_transfers()
        self.owned.suspend()

    def close(self, topic: str, now: float) -> None:
        if topic in self.owned:
            owned = self.owned.peek(topic)
            self.owned.remove(topic)
            self.retention.forget(owned)
            self.touched.pop(topic, None)
            self.opener.damaged_history.pop(topic, None)
            self.subscribers.on_closed(owned, now)
            self._exchange.forget_topic(topic)

    def on_topic(self, topic: str, history: int | None, state: TopicState) -> None:
        present = state not in (TopicState.DROPPED, TopicState.EVICTED)
        if topic not in self.owned:
            # Clients are refused at this point, but the news of another broker's topic cannot be.
            if not present:
                self._unlogged.pop(topic, None)
            if self.disk.problem or self.disk.room.left_for_bookkeeping < 0:
                if present:
                    self._unlogged[topic] = history
                return
            if history is None:
                history = self._unlogged.get(topic)
            self._begin_log(topic, state if present else TopicState.DROPPED)
            if history is None:
                return
        log = self.owned[topic].log
        if state == TopicState.EVICTED:
            history = EVICTED_HISTORY
        head = log.head._replace(
            exists=state if present else TopicState.DROPPED,
            history=DEFAULT_HISTORY if history is None else history,
        )
        self.commits.amend(topic, head if present else head._replace(start=log.end, history_start=log.end))
        self.touched[topic] = None

    def is_needed(self, topic: str) -> bool:
        """Return whether removing the topic would lose anything that a subscription has been promised."""
        if topic in self.opener.damaged_history:
            return True  # a subscriber that asks for its history is owed a gap
        return topic in self.owned and self.owned.peek(topic).is_needed(self.subscribers.enrolments.by_key)

    def on_history_evicted(self, topic: str) -> None:
        if topic in self.owned:
            self.touched[topic] = None

    def append(self, topic: str, batch: Batch, is_own: bool, receipt: Receipt | None) -> Batch:
        """Write the batch to its topic's log, and return it with its offset."""
        if topic in self._unlogged and (is_own or self._is_awaited(topic)):
            self._log_late(topic)
        owned = self.owned.get(topic)
        if owned is None and not is_own and self._is_awaited(topic):
            owned = self._begin_log(topic, TopicState.DROPPED)  # a batch can overtake the news of its topic
        if owned is None or not owned.is_writable:
            return batch
        if not is_own and self.shortage(topic, len(batch.body)) and not self._is_awaited(topic):
            return batch  # no durable subscription wants it, so it can pass through a full broker
        log, head = owned.log, batch.head
        # In a routed network a batch comes again when this broker has restarted.
        repeats = (
            max(log.cursors.get(cursor_key(head.stream, own), 0) for own in (True, False)) + 1 - head.first
        )
        if repeats >= head.messages:
            if receipt:
                self.commits.hold_until_kept(receipt, topic, is_own)
            return batch._replace(log=log.head.log, offset=max(0, log.end - head.messages))
        fresh = OpenedBatch(batch).parts(range(repeats, head.messages), False)[0] if repeats > 0 else batch
        self.subscribers.give_places(owned, fresh)
        self.touched[topic] = self.retention.grown[topic] = None
        if is_own and receipt is None:  # a will or a classic message, which nobody sends again
            owned.ended[head.stream] = None
        self.commits.append(log, fresh, is_own, receipt)
        return batch._replace(log=log.head.log, offset=max(0, log.end - head.messages))

    def reached(self, topic: str, stream: int) -> int:
        return self.owned[topic].log.cursors.get(stream, 0) if topic in self.owned else 0

    def end_stream(self, topic: str, stream: int) -> None:
        if owned := self.owned.get(topic):
            owned.ended[stream] = self.touched[topic] = None

    def advance(self, now: float) -> None:
        self._now = now
        if self.health.has_news:
            self.health.report()
            if self.disk.problem:
                self.commits.fail_receipts(now)
        self.retention.advance(now)
        self.commits.advance(now)
        self.subscribers.read()

    def review(self, now: float) -> None:
        self.disk.room.topics = len(self.logs.by_topic)
        for topic in list(islice(self._unlogged, LOGGED_AT_ONCE)):
            if not self.disk.problem and not self.bookkeeping_shortage(topic):
                self._log_late(topic)
        self.room_waiters = dict.fromkeys(each for each in self.room_waiters if each(now))
        self.subscribers.review(now)
        self.retention.review(now)

    def add_rows(self, status: dict[str, Any], now: float) -> None:
        status["store"] = {
            "bytes": self.logs.bytes,
            "problem": self.disk.problem or self.health.trouble,
            "damaged": self.health.damaged,
        }
        status["durable"] = self.subscribers.listing(now)

    def _touch(self, topic: str) -> None:
        self.touched[topic] = None

    def _log_late(self, topic: str) -> None:
        history = self._unlogged[topic]
        head = self._begin_log(topic, self._exchange.topic(topic).origin).log.head
        if history is not None:
            self.commits.amend(topic, head._replace(history=history))

    def _begin_log(self, topic: str, state: TopicState) -> OwnedLog:
        assert topic not in self.owned, "a topic would get a second log"
        self._unlogged.pop(topic, None)
        self.commits.amend(topic, LogHead(self._random.getrandbits(64) or 1, state, DEFAULT_HISTORY))
        owned = self.owned.add(topic, self._now)
        self.touched[topic] = None
        owned.has_history = True
        return owned

    def _is_awaited(self, topic: str) -> bool:
        """Return whether a durable subscription here wants the topic from other brokers of a network."""
        wanting = (
            () if self._exchange.settings.routing == "ring" else self.subscribers.enrolments.including(topic)
        )
        return any(each.terms.durable for each in wanting)

    def _on_kept(self, topic: str, end: int, batch: Batch | None, now: float) -> None:
        if (owned := self.owned.active.get(topic)) and end != owned.kept_end:
            owned.kept_end = end
            self.subscribers.on_kept(owned, batch, now)
