"""The one place where the broker keeps messages, and all that the core sees of this package.

Every broker has the newest batches in memory, as each topic's history and in the replay buffer. With a store
or in a ring the log is also *persistent*: each topic has a sequence of batches with offsets, which a storage
backend holds, and each subscription has a committed offset in it. A log that is not persistent begins no such
sequence, so it never has anything to wait for.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import Any, Final

from pubsub_udp.broker.background import Work
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.idle_topics import Topic
from pubsub_udp.broker.log.batch_queue import QueuedBatch
from pubsub_udp.broker.log.disk_space import footprint
from pubsub_udp.broker.log.health import NEARLY_FULL, StoreHealth
from pubsub_udp.broker.log.history import Search, look_up
from pubsub_udp.broker.log.memory_storage import MemoryStorage
from pubsub_udp.broker.log.offsets import SubscriptionOffsets
from pubsub_udp.broker.log.opener import LogOpener
from pubsub_udp.broker.log.owned_log import OwnedLog
from pubsub_udp.broker.log.replay import ReplayBuffer, replay
from pubsub_udp.broker.log.retention import Retention
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import LOST_WRITES, Contents
from pubsub_udp.broker.log.topic_log import EVICTED_HISTORY, TopicLog, cursor_key
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt, Then
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.topics import Topics
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import DEFAULT_HISTORY, Cursor, GapReason
from pubsub_udp.wire.copies import Amendment, LogHead
from pubsub_udp.wire.topic_state import TopicState

LOGGED_AT_ONCE: Final = 1000
HAS_HAD_PEERS: Final = "has had peers"
# This fact is set for the grace period after a loss, so that another restart does not hide the loss.
RECENT_LOSS: Final = "recent loss"

OnFound = Callable[[str, Batch, float], None]


class MessageLog:
    def __init__(self, context: Context, topics: Topics, store: Contents | None, has_peers: bool) -> None:
        """`store` is what the broker's store held at the start. Without one, a ring's logs are in memory."""
        settings = context.settings
        self.has_store = store is not None
        self.is_replicated = settings.routing == "ring"
        self.is_persistent = self.has_store or self.is_replicated
        self._memory = None if store else MemoryStorage()
        contents = store or MemoryStorage().load()
        self.facts = contents.tables.facts  # as they were at the start
        # A complete log has every message of its topics. In a routed network, what other brokers confirm
        # while this one is down is in no log here.
        is_routed = has_peers or HAS_HAD_PEERS in self.facts
        self.is_complete = self.is_replicated or (self.has_store and not is_routed)
        state = self.state = LogState(context, topics, contents, self._on_kept)
        self.history = state.history
        self.replay_buffer = ReplayBuffer(settings.replay_bytes, settings.replay_time)
        self.offsets = SubscriptionOffsets(state, contents, self.is_persistent, self.is_complete)
        self.retention = Retention(state, self.offsets, self.close)
        self.opener = LogOpener(state, self.offsets, self.retention, contents)
        self.room_waiters: dict[Callable[[float], bool], None] = {}  # each is called until it returns False
        self._health = StoreHealth(state.disk, context.logger)
        self._context = context
        self._unlogged: dict[str, int | None] = {}  # topics whose logs wait for room, with their history
        self._loss_is_old_at = NEVER
        self._now = 0.0
        topics.on_change, topics.idle.is_needed = self._on_topic, self._is_needed
        self.history.on_evicted = self._on_history_evicted
        for each in state.logs.load() if self.is_replicated else ():
            state.logs.by_topic.pack(each.topic)

    def start(self, epoch: int, now: float) -> None:
        """Restore what the store holds, once the cluster is there to hear of it. `epoch` is the ring's."""
        state = self.state
        self.offsets.start(now)
        if HAS_HAD_PEERS in self.facts and not self.is_replicated:
            self.offsets.report_gap_to_absent(None, GapReason.CUT_OFF)
        if self.facts.get(LOST_WRITES) or self.facts.get(RECENT_LOSS):
            self.offsets.note_loss(lambda _: True, GapReason.STORE_DAMAGED, now)
            self.set_fact(RECENT_LOSS, b"1")
            self._loss_is_old_at = now + self._context.settings.grace
        logs: Iterable[TopicLog] = state.logs.by_topic.values() if self.is_replicated else state.logs.load()
        if self.facts.get(LOST_WRITES):  # Nobody knows what the store has lost, so everybody gets a gap.
            self.offsets.suspect_loss(lambda _: True, GapReason.STORE_DAMAGED, now)
            self.set_fact(LOST_WRITES, b"")
            for log in (logs := list(logs)):
                # Offsets will be used again, so a client's commits from before must not count. In a ring that
                # is settled by comparing the copies, where a record that had to be made anew loses.
                if not self.is_replicated or not log.eras:
                    head = log.head._replace(log=self._context.random.getrandbits(64) or 1)
                    state.logs.amend(Amendment(epoch, log.version, log.topic, head))
        if not self.is_replicated:
            self.opener.open_stored(logs, now)

    def set_fact(self, name: str, value: bytes) -> None:
        if self.is_persistent:
            self.state.disk.changes.facts[name] = value

    @property
    def is_unwritable(self) -> bool:
        return self.state.disk.problem is not None

    @property
    def is_drained(self) -> bool:
        return self.is_replicated or self.state.commits.is_idle or self.is_unwritable

    def has_work(self, now: float) -> bool:
        has_job = self._memory is not None and self.state.disk.has_job(now)
        return has_job or self.state.commits.has_work or self.offsets.has_work or self._health.has_news

    def append_problem(self, topic: str, size: int) -> str | None:
        """Return why a batch of this size cannot be appended at present, or None."""
        return (self.read_problem(topic) or self.shortage(topic, size)) if self.is_persistent else None

    def shortage(self, topic: str, size: int) -> str | None:
        """Return why a batch of this size cannot be written, here or by the topic's other holders."""
        needed = footprint(topic, size)
        if self.state.disk.problem:
            return self._health.trouble
        return (
            self.state.commits.copies.shortage(topic, needed)
            if self.state.disk.room.has_room_for(needed)
            else NEARLY_FULL
        )

    def bookkeeping_problem(self, topic: str | None) -> str | None:
        """Return why a new topic or a new durable subscription cannot be kept at present, or None."""
        return self._health.trouble if self.is_unwritable else self.bookkeeping_shortage(topic)

    def bookkeeping_shortage(self, topic: str | None) -> str | None:
        """Return why there is no room even for a new topic, a new durable subscription or a will, or None."""
        if self.state.disk.room.left_for_bookkeeping < 0:
            return NEARLY_FULL
        return None if topic is None else self.state.commits.copies.shortage(topic, None)

    def must_hold_back(self, topic: str, size: int) -> bool:
        """Return whether a batch from another broker of a network has to wait until the store has room."""
        return self.is_persistent and self.shortage(topic, size) is not None and self._is_awaited(topic)

    def read_problem(self, topic: str | None) -> str | None:
        """Return why the topic, or one of them all, cannot even be read at present."""
        owned = self.state.owned.active.get(topic or "")
        is_opening = self.opener.reading if topic is None else owned and not owned.has_history
        return "the broker is reading its store" if is_opening else None

    def suspend(self, now: float) -> None:
        """Stop writing to all logs, until each topic is opened again."""
        self.state.commits.abandon(now)
        self.state.logs.abandon_transfers()
        self.state.owned.suspend()

    def close(self, topic: str, now: float) -> None:
        if topic in self.state.owned:
            owned = self.state.owned.peek(topic)
            self.state.owned.remove(topic)
            self.retention.forget(owned)
            self.state.touched.pop(topic, None)
            self.opener.damaged_history.pop(topic, None)
            self.offsets.on_closed(owned, now)
            self.state.topics.forget(topic)
            self.history.trim(topic, 0)

    def _on_topic(self, topic: str, history: int | None, state: TopicState) -> None:
        present = state not in (TopicState.DROPPED, TopicState.EVICTED)
        if history is not None or not present:
            self.history.trim(topic, history or 0)
        if not self.is_persistent:
            return
        if topic not in self.state.owned:
            # Clients are refused at this point, but the news of another broker's topic cannot be.
            if not present:
                self._unlogged.pop(topic, None)
            if self.state.disk.problem or self.state.disk.room.left_for_bookkeeping < 0:
                if present:
                    self._unlogged[topic] = history
                return
            if history is None:
                history = self._unlogged.get(topic)
            self._begin_log(topic, state if present else TopicState.DROPPED)
            if history is None:
                return
        log = self.state.owned[topic].log
        if state == TopicState.EVICTED:
            history = EVICTED_HISTORY
        head = log.head._replace(
            exists=state if present else TopicState.DROPPED,
            history=DEFAULT_HISTORY if history is None else history,
        )
        self.state.commits.amend(
            topic, head if present else head._replace(start=log.end, history_start=log.end)
        )
        self.state.touched[topic] = None

    def _is_needed(self, topic: str) -> bool:
        """Return whether removing the topic would lose anything that a subscription has been promised."""
        # With damaged history, a subscriber that asks for it is owed a gap.
        if topic in self.history.topics or topic in self.opener.damaged_history:
            return True
        return topic in self.state.owned and self.state.owned.peek(topic).is_needed(
            self.offsets.enrolments.by_key
        )

    def _on_history_evicted(self, topic: str) -> None:
        self.state.topics.idle.consider(topic)
        if topic in self.state.owned:
            self.state.touched[topic] = None

    def append(self, topic: Topic, batch: Batch, receipt: Receipt | None) -> Batch:
        """Keep a batch of a publisher here, and return it with its offset. The receipt waits for that."""
        is_in_history = False
        if self.is_persistent:
            is_in_history = batch.head.last <= self.last_index(topic.name, batch.head.stream)
            batch = self._write(topic.name, batch, True, receipt)
        queued = QueuedBatch.of(batch)
        self.replay_buffer.add(topic.name, queued)
        if topic.history and not queued.is_addressed and not is_in_history:
            self.history.add(topic.name, queued, topic.history)
        return batch

    def append_forwarded(self, topic: str, batch: Batch, receipt: Receipt | None) -> Batch:
        """Keep a batch that has come from another broker of a network, for the durable subscriptions here."""
        return self._write(topic, batch, False, receipt) if self.is_persistent and not batch.log else batch

    def hold_until_kept(self, receipt: Receipt, topic: str) -> None:
        self.state.commits.hold_until_kept(receipt, topic)

    def when_kept(self, then: Callable[[int, float], None], now: float) -> None:
        """Call `then` with OK once all changes so far are kept, or with UNAVAILABLE."""
        self.state.commits.when_all_kept(then, now)

    def search(
        self, selector: Selector, history: int, standing_us: int, cursors: Iterable[Cursor], now: float
    ) -> Search:
        """Search what is kept now: the replay buffer for a subscription that returns, or else history."""
        if standing_us:
            since, buffer = now - standing_us / 1e6, self.replay_buffer
            return replay(
                [(name, buffer.since(name, since)) for name in selector.among(buffer.topics)],
                selector,
                cursors,
            )
        names = [name for name in selector.among(self.history.topics) if name in self.history.topics]
        kept = [(name, self.history.batches(name), self.state.topics.by_name[name].history) for name in names]
        return look_up(kept, selector.where, history)

    def run_search(self, key: Hashable, search: Search, on_found: OnFound, on_done: Then) -> None:
        """Run a search in the background, and pass on each batch as it is found."""

        def work() -> Work[None]:
            for amount, found in search:
                if found:
                    on_found(*found, self._context.jobs.now)
                yield amount

        self._context.jobs.run(key, work(), lambda _, now: on_done(now))

    def _write(self, topic: str, batch: Batch, is_own: bool, receipt: Receipt | None) -> Batch:
        """Write the batch to its topic's log, and return it with its offset."""
        if topic in self._unlogged and (is_own or self._is_awaited(topic)):
            self._log_late(topic)
        owned = self.state.owned.get(topic)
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
                self.state.commits.hold_until_kept(receipt, topic, is_own)
            return batch._replace(log=log.head.log, offset=max(0, log.end - head.messages))
        fresh = OpenedBatch(batch).parts(range(repeats, head.messages), False)[0] if repeats > 0 else batch
        self.offsets.give_places(owned, fresh)
        self.state.touched[topic] = self.retention.grown[topic] = None
        if is_own and receipt is None:  # a will or a classic message, which nobody sends again
            owned.ended[head.stream] = None
        self.state.commits.append(log, fresh, is_own, receipt)
        return batch._replace(log=log.head.log, offset=max(0, log.end - head.messages))

    def last_index(self, topic: str, stream: int) -> int:
        return self.state.owned[topic].log.cursors.get(stream, 0) if topic in self.state.owned else 0

    def end_stream(self, topic: str, stream: int) -> None:
        if owned := self.state.owned.get(topic):
            owned.ended[stream] = self.state.touched[topic] = None

    def advance(self, now: float) -> None:
        self._advance(now)
        if self._memory and self.state.disk.has_job(now):
            self.state.disk.finish_job(self._memory.run(self.state.disk.take_job(now)), now)
            self._advance(now)

    def _advance(self, now: float) -> None:
        self._now = now
        if self._health.has_news:
            self._health.report()
            if self.state.disk.problem:
                self.state.commits.fail_receipts(now)
        self.retention.advance(now)
        self.state.commits.advance(now)
        self.offsets.read()

    def review(self, now: float) -> None:
        self.replay_buffer.expire(now)
        if not self.is_persistent:
            return
        self.state.disk.room.topics = len(self.state.logs.by_topic)
        for topic in list(islice(self._unlogged, LOGGED_AT_ONCE)):
            if not self.state.disk.problem and not self.bookkeeping_shortage(topic):
                self._log_late(topic)
        self.room_waiters = dict.fromkeys(each for each in self.room_waiters if each(now))
        self.offsets.review(now)
        self.retention.review(now)
        if now >= self._loss_is_old_at:
            self.set_fact(RECENT_LOSS, b"")
            self._loss_is_old_at = NEVER

    def status(self, now: float) -> dict[str, Any]:
        store = {
            "bytes": self.state.logs.bytes,
            "problem": self.state.disk.problem or self._health.trouble,
            "damaged": self._health.damaged,
        }
        return {"store": store, "durable": self.offsets.listing(now)} if self.is_persistent else {}

    def _log_late(self, topic: str) -> None:
        history = self._unlogged[topic]
        head = self._begin_log(topic, self.state.topics.get(topic).origin).log.head
        if history is not None:
            self.state.commits.amend(topic, head._replace(history=history))

    def _begin_log(self, topic: str, state: TopicState) -> OwnedLog:
        assert topic not in self.state.owned, "a topic would get a second log"
        self._unlogged.pop(topic, None)
        self.state.commits.amend(
            topic, LogHead(self._context.random.getrandbits(64) or 1, state, DEFAULT_HISTORY)
        )
        owned = self.state.owned.add(topic, self._now)
        self.state.touched[topic] = None
        owned.has_history = True
        return owned

    def _is_awaited(self, topic: str) -> bool:
        """Return whether a durable subscription here wants the topic from other brokers of a network."""
        wanting = () if self.is_replicated else self.offsets.enrolments.including(topic)
        return any(each.terms.durable for each in wanting)

    def _on_kept(self, topic: str, end: int, batch: Batch | None, now: float) -> None:
        if (owned := self.state.owned.active.get(topic)) and end != owned.kept_end:
            owned.kept_end = end
            self.offsets.on_kept(owned, batch, now)
