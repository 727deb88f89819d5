"""Writes batches to their topics' logs, and keeps those logs in step with the core's table of topics."""

from itertools import islice
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.health import StoreHealth
from pubsub_udp.broker.log.offset_table import OffsetTable
from pubsub_udp.broker.log.open_logs import OpenLog
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.topic_log import EVICTED_HISTORY, cursor_key
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.wire.control import DEFAULT_HISTORY
from pubsub_udp.wire.copies import LogHead
from pubsub_udp.wire.topic_state import TopicState

CREATED_AT_ONCE: Final = 1000  # One review creates at most this many deferred logs.


class LogWriter:
    def __init__(self, state: LogState, table: OffsetTable, health: StoreHealth, is_persistent: bool) -> None:
        self._state = state
        self._open_logs = state.open_logs
        self._table = table
        self._health = health
        self._is_persistent = is_persistent
        self._deferred: dict[str, int | None] = {}  # topics whose logs wait for space, with their history
        state.topics.on_change, state.topics.idle.is_needed = self._on_topic_changed, self._is_needed
        state.history.on_evicted = self._on_history_evicted
        state.retained.on_removed = state.topics.idle.consider

    def write(self, topic: str, batch: Batch, is_own: bool, receipt: Receipt | None) -> Batch:
        """Append what is new in the batch to its topic's log, and return the batch with its offset."""
        if topic in self._deferred and (is_own or self.is_awaited(topic)):
            self._create_deferred(topic)
        open_log = self._open_logs.get(topic)
        if open_log is None and not is_own and self.is_awaited(topic):
            open_log = self._create(topic, TopicState.DROPPED)  # A batch can overtake the news of its topic.
        if open_log is None or not open_log.is_writable:
            return batch
        if not is_own and self._health.shortage(topic, len(batch.body)) and not self.is_awaited(topic):
            return batch  # No durable subscription wants it, so it can pass through a full broker.
        log, head = open_log.log, batch.head
        # In a routed network a batch comes again when this broker has restarted.
        reached = max(log.cursors.get(head.stream, 0), log.cursors.get(cursor_key(head.stream, False), 0))
        repeats = reached + 1 - head.first
        if repeats < head.messages:
            new = OpenedBatch(batch).parts(range(repeats, head.messages), False)[0] if repeats > 0 else batch
            self._table.assign_for_batch(open_log, new)
            self._open_logs.touched[topic] = self._open_logs.grown[topic] = None
            if is_own and receipt is None:  # Nobody sends a will or a classic message again.
                open_log.ended_streams[head.stream] = None
            self._state.commits.append(log, new, is_own, receipt)
        elif receipt:
            self._state.commits.hold_until_kept(receipt, topic, is_own)
        return batch.in_log(log.head.log, max(0, log.end - head.messages))

    def is_awaited(self, topic: str) -> bool:
        """Return whether `keep` or a durable subscription here wants the topic from other brokers."""
        if self._state.settings.routing == "ring":
            return False
        if self._state.settings.keep and not topic.startswith("$"):
            return True
        return any(each.record.durable for each in self._state.registry.including(topic))

    def create_deferred_logs(self) -> None:
        for topic in list(islice(self._deferred, CREATED_AT_ONCE)):
            if not self._state.storage.problem and not self._health.bookkeeping_shortage(topic):
                self._create_deferred(topic)

    def _create_deferred(self, topic: str) -> None:
        history = self._deferred[topic]
        head = self._create(topic, self._state.topics.get(topic).origin).log.head
        if history is not None:
            self._state.commits.update(topic, head._replace(history=history))

    def _create(self, topic: str, state: TopicState) -> OpenLog:
        assert topic not in self._open_logs, "a topic would get a second log"
        self._deferred.pop(topic, None)
        log_id = self._state.context.random.getrandbits(64) or 1
        self._state.commits.update(topic, LogHead(log_id, state, DEFAULT_HISTORY))
        return self._open_logs.add(topic, self._state.now, has_history=True)

    def _on_topic_changed(self, topic: str, history: int | None, state: TopicState) -> None:
        exists = state not in (TopicState.DROPPED, TopicState.EVICTED)
        if history is not None or not exists:
            self._state.history.trim(topic, history or 0)
        if state == TopicState.DROPPED:
            self._state.retained.remove(topic)
        if not self._is_persistent:
            return
        if not (open_log := self._open_logs.get(topic)):
            if not exists:
                self._deferred.pop(topic, None)
            if self._state.storage.problem or self._health.bookkeeping_shortage(None):
                if exists:  # Clients are refused now, but the news of another broker's topic cannot be.
                    self._deferred[topic] = history
                return
            history = self._deferred.get(topic) if history is None else history
            open_log = self._create(topic, state if exists else TopicState.DROPPED)
            if history is None:
                return
        log = open_log.log
        history = EVICTED_HISTORY if state == TopicState.EVICTED else history
        head = log.head._replace(exists=state, history=DEFAULT_HISTORY if history is None else history)
        if not exists:
            head = head._replace(exists=TopicState.DROPPED, start=log.end, history_start=log.end)
        self._state.commits.update(topic, head)
        self._open_logs.touched[topic] = None

    def _is_needed(self, topic: str) -> bool:
        """Return whether removing the topic would lose a message or a gap that a subscription is owed."""
        if topic in self._state.history.topics or topic in self._state.history.damaged:
            return True
        if topic in self._state.retained:
            return True
        if topic not in self._open_logs:
            return False
        open_log = self._open_logs.peek(topic)
        is_kept = self._state.settings.keep > 0 and open_log.log.head.start < open_log.log.end
        return is_kept or open_log.is_needed(self._state.registry.by_key)

    def _on_history_evicted(self, topic: str) -> None:
        self._state.topics.idle.consider(topic)
        if topic in self._open_logs:
            self._open_logs.touched[topic] = None
