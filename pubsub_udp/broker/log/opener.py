"""Opens the logs that come from the store or from another member: it restores their topics and history."""

from collections.abc import Iterable
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import BOOKKEEPING
from pubsub_udp.broker.log.batch_queue import QueuedBatch
from pubsub_udp.broker.log.local_logs import ByTopic
from pubsub_udp.broker.log.offsets import SubscriptionOffsets
from pubsub_udp.broker.log.owned_log import OwnedLog
from pubsub_udp.broker.log.retention import Retention
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import Contents, Entry, Read
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import DEFAULT_HISTORY, GapNotice, GapReason
from pubsub_udp.wire.topic_state import origin_of

HISTORY_READ: Final = 1 << 20


class LogOpener:
    def __init__(
        self, state: LogState, offsets: SubscriptionOffsets, retention: Retention, contents: Contents
    ) -> None:
        self._offsets = offsets
        self._retention = retention
        self.reading = 0  # topics whose history is being read
        self.damaged_history: dict[str, int] = {}  # by topic: the offset at which its last hole ends
        self._state = state
        self._stored_history = contents.history

    def open(self, topic: str, now: float) -> None:
        """Make this broker the writer of a log that it holds."""
        log = self._state.logs.by_topic[topic]
        owned = self._state.owned.get(topic)
        self._state.commits.amend(topic, log.head)
        self._state.touched[topic] = None
        if owned:
            owned.is_writable, owned.opened_end = True, log.end
            self._on_opened(owned)
        else:
            self._state.owned.opened_at = now
            self._open_from(self._restore_topic(log), topic, now)

    def open_stored(self, logs: Iterable[TopicLog], now: float) -> None:
        """Become the writer of all logs of the store. One whose history came with it stays inactive."""
        self._state.owned.opened_at = now
        history = ByTopic(self._stored_history)
        for log in logs:
            topic, start = log.topic, self._restore_topic(log)
            for entry in history.take(topic):
                if entry.start <= start < entry.end <= log.end:
                    self._add_history(log, entry, now)
                    start = entry.end
            if start < log.end or not self._retention.add_inactive(log):
                self._open_from(start, topic, now).kept_end = log.end
            elif topic not in self._state.history.topics:
                self._state.topics.idle.consider(topic)
        history.skip_the_rest()

    def report_damaged_history(self, subscription: Subscription, count: int) -> None:
        """Give a new subscription a gap for each topic whose last `count` messages are not all there."""
        for topic, end in list(self.damaged_history.items()):
            since, depth = (
                self._state.logs.by_topic.peek(topic).end - end,
                self._state.topics.get(topic).history,
            )
            if since >= depth:
                del self.damaged_history[topic]
            elif since < count and subscription.includes(topic):
                subscription.report_gap(topic, GapNotice(GapReason.STORE_DAMAGED))

    def _restore_topic(self, log: TopicLog) -> int:
        """Enter the log's topic in the table, and return the offset from which its history is needed."""
        head = log.head
        if head.exists:
            depth = None if head.history == DEFAULT_HISTORY else head.history
            self._state.topics.restore(log.topic, depth, origin_of(head.exists))
        return head.history_start if self._state.topics.get(log.topic).history else log.end

    def _open_from(self, history_start: int, topic: str, now: float) -> OwnedLog:
        owned = self._state.owned.add(topic, now)
        self._state.touched[topic] = None
        self.reading += 1
        self._read_history(owned, history_start, now)
        return owned

    def _add_history(self, log: TopicLog, entry: Entry, now: float) -> None:
        """Decode only a batch that may have a recipient, since decoding would slow the start."""
        start, end, body, born, nice, is_own, _ = entry
        if is_own and (start >= log.addressed_end or decode_batch_head(body).handling.recipient is None):
            weight = len(body) + BOOKKEEPING
            batch = QueuedBatch(body, born, now, nice, log.head.log, start, end - start, weight, False)
            self._state.history.add(log.topic, batch, self._state.topics.get(log.topic).history)

    def _read_history(self, owned: OwnedLog, start: int, now: float) -> None:
        log = owned.log
        if self._state.owned.active.get(log.topic) is owned and start < log.end:
            self._state.disk.read(
                Read(log.topic, start, log.end, HISTORY_READ), partial(self._on_history, owned, start)
            )
            return
        self.reading -= 1
        if self._state.owned.active.get(log.topic) is owned:
            owned.has_history = True
            self._on_opened(owned)

    def _on_opened(self, owned: OwnedLog) -> None:
        self._offsets.on_opened(owned)
        self._state.topics.idle.consider(owned.log.topic)

    def _on_history(self, owned: OwnedLog, start: int, entries: list[Entry], now: float) -> None:
        log = owned.log
        is_current = self._state.owned.active.get(log.topic) is owned
        if is_current and not entries:
            self.damaged_history[log.topic] = log.end
        for entry in entries if is_current else ():
            if entry.start > start:
                self.damaged_history[log.topic] = entry.start
            start = entry.end
            self._add_history(log, entry, now)
        self._read_history(owned, entries[-1].end if entries else log.end, now)
