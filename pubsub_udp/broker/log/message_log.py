"""The one place where the broker keeps messages. The core sees only `MessageLog` and its `offsets`.

Every broker has the newest batches in memory, as each topic's history and in the replay buffer, and each
topic's retained message. With a store, in a ring or with `keep`, it is also *persistent*: each topic has a
log of batches, with offsets.

1. `writer.py` appends a batch to its topic's log. Each subscription that wants the batch has a *committed
   offset* in that log, before which it has had everything (`offset_table.py`).
2. `commits.py` holds the publisher's receipt until the batch is *kept*: written to storage, and replicated.
3. `readers.py` gives kept batches to durable subscriptions. Their clients commit offsets (`offsets.py`).
4. `retention.py` trims the log up to the lowest committed offset, or further if it is over a limit.
5. After a restart or a failover, `recovery.py` opens the log again, and readers go on from their offsets.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from pubsub_udp.broker.background import Work
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.idle_topics import Topic
from pubsub_udp.broker.lazy_tables import LazyList
from pubsub_udp.broker.log.batch_queue import QueuedBatch
from pubsub_udp.broker.log.disk_space import PAGE_SIZE
from pubsub_udp.broker.log.health import StoreHealth
from pubsub_udp.broker.log.history import Search, look_up
from pubsub_udp.broker.log.memory_storage import MemoryStorage
from pubsub_udp.broker.log.offset_table import OffsetTable
from pubsub_udp.broker.log.offsets import SubscriptionOffsets
from pubsub_udp.broker.log.peer_offsets import PeerOffsets
from pubsub_udp.broker.log.recovery import LogRecovery
from pubsub_udp.broker.log.replay import ReplayBuffer, replay
from pubsub_udp.broker.log.retention import Retention
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import HAS_HAD_PEERS, Changes, Contents
from pubsub_udp.broker.log.stream_holes import StreamHoles
from pubsub_udp.broker.log.topic_log import cursor_key
from pubsub_udp.broker.log.writer import LogWriter
from pubsub_udp.broker.receipt import Receipt, Then
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.topics import Topics
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Cursor

OnFound = Callable[[str, Batch, float], None]


class MessageLog:
    def __init__(self, context: Context, topics: Topics, store: Contents | None, has_peers: bool) -> None:
        """`store` is what the broker's store held at the start. Without one, a ring's logs are in memory."""
        contents = store or Contents(Changes(), ())
        self.facts = contents.tables.facts  # as they were at the start
        self.has_store = store is not None
        self.is_replicated = context.settings.routing == "ring"
        self.outlives_the_broker = self.has_store or self.is_replicated
        self.is_persistent = self.outlives_the_broker or context.settings.keep > 0
        # In a routed network, what other brokers confirm while this one is down is in no log here.
        is_routed = has_peers or HAS_HAD_PEERS in self.facts
        self.has_every_message = self.is_replicated or (self.has_store and not is_routed)
        state = self.state = LogState(context, topics, contents, self.has_store)
        self.retained = state.retained
        self.retained.keeps_tombstones = is_routed and not self.is_replicated
        self.history = state.history
        self.storage = state.storage  # Whoever runs the storage backend takes its jobs from here.
        self.replay_buffer = ReplayBuffer(context.settings.replay_bytes, context.settings.replay_time)
        self.space_waiters: dict[Callable[[float], bool], None] = {}  # Each is called until it returns False.
        self.handed_over_at = -NEVER  # when a topic last went to another member of a ring
        self._memory = None if store else MemoryStorage()
        self._health = StoreHealth(state)
        self._table = OffsetTable(state)
        self._writer = LogWriter(state, self._table, self._health, self.is_persistent)
        self._retention = Retention(state, self._table, self.has_store)
        self.holes = StreamHoles(state)
        self.peers = PeerOffsets(state, self._table)
        self.offsets = SubscriptionOffsets(state, self._table, self.is_persistent, self.has_every_message)
        self.recovery = LogRecovery(state, self.offsets, self._retention, contents)

    # Whether the log can be used. Each `problem` and `shortage` is the reason for a refusal, or None.

    @property
    def is_unwritable(self) -> bool:
        return self.storage.problem is not None

    def read_problem(self, topic: str | None) -> str | None:
        """Return why the topic, or with None some topic, cannot even be read at present."""
        open_log = self.state.open_logs.active.get(topic or "")
        is_opening = self.recovery.reading if topic is None else open_log and not open_log.has_history
        unread = self.retained.unread
        lacks_retained = unread and (topic is None or topic in unread)
        return "the broker is reading its store" if is_opening or lacks_retained else None

    def append_problem(self, topic: str, size: int) -> str | None:
        """Return why a batch of this size cannot be appended at present."""
        if not self.is_persistent:
            return None
        if size <= PAGE_SIZE and topic.startswith(SESSION_PREFIX):  # Reading a backlog needs these writes.
            return self.read_problem(topic) or self.bookkeeping_problem(topic)
        return self.read_problem(topic) or self._health.shortage(topic, size)

    def bookkeeping_problem(self, topic: str | None) -> str | None:
        """Return why a new topic or a new durable subscription cannot be kept at present."""
        return self._health.trouble if self.is_unwritable else self.bookkeeping_shortage(topic)

    def bookkeeping_shortage(self, topic: str | None) -> str | None:
        return self._health.bookkeeping_shortage(topic)

    def must_hold_back(self, topic: str, size: int) -> bool:
        """Return whether a batch from another broker of a network has to wait until the store has space."""
        is_short = self.is_persistent and self._health.shortage(topic, size) is not None
        return is_short and self._writer.is_awaited(topic)

    # Writing

    def append(self, topic: Topic, batch: Batch, receipt: Receipt | None) -> Batch:
        """Keep a batch of a publisher here, and return it with its offset. The receipt waits for that."""
        is_in_history = False
        if self.is_persistent:
            is_in_history = batch.head.last <= self.last_index(topic.name, batch.head.stream)
            batch = self._writer.write(topic.name, batch, True, receipt)
        if batch.head.handling.retain and not (self.is_replicated or is_in_history):
            self.retained.put(topic.name, batch)  # In a ring, `LocalLogs` does this at every replica.
        queued = QueuedBatch.of(batch)
        self.replay_buffer.add(topic.name, queued)
        if topic.history and not queued.is_addressed and not is_in_history:
            self.history.add(topic.name, queued, topic.history)
        return batch

    def append_forwarded(self, topic: str, batch: Batch, receipt: Receipt | None) -> Batch:
        """Keep a batch that has come from another broker of a network, for the durable subscriptions here."""
        if batch.head.handling.retain and batch.head.handling.recipient is None:
            self.retained.merge(topic, batch)
        is_to_write = self.is_persistent and not batch.log_id
        return self._writer.write(topic, batch, False, receipt) if is_to_write else batch

    def last_index(self, topic: str, stream: int) -> int:
        """Return the index of the last message of a publisher's stream that the topic's log has, or 0."""
        open_log = self.state.open_logs.get(topic)
        return open_log.log.cursors.get(stream, 0) if open_log else 0

    def last_forwarded_index(self, topic: str, stream: int) -> int:
        """Return the same for a stream that has come from other brokers of a network."""
        return self.last_index(topic, cursor_key(stream, False))

    def end_stream(self, topic: str, stream: int) -> None:
        if open_log := self.state.open_logs.get(topic):
            open_log.ended_streams[stream] = self.state.open_logs.touched[topic] = None

    def set_fact(self, name: str, value: bytes) -> None:
        if self.is_persistent:
            self.storage.changes.facts[name] = value

    def hold_until_kept(self, receipt: Receipt, topic: str, may_fail: bool = True) -> None:
        self.state.commits.hold_until_kept(receipt, topic, may_fail)

    def when_kept(self, then: Callable[[int, float], None], now: float) -> None:
        self.state.commits.when_all_kept(then, now)

    # Searching the batches that are in memory

    def search(
        self, selector: Selector, history: int, standing_us: int, cursors: Iterable[Cursor], now: float
    ) -> Search:
        """Search what is held now: the replay buffer for a subscription that returns, or else history."""
        if standing_us:
            since, buffer = now - standing_us / 1e6, self.replay_buffer
            recent = [(name, buffer.since(name, since)) for name in selector.among(buffer.topics)]
            return replay(recent, selector, cursors)
        names = [name for name in selector.among(self.history.topics) if name in self.history.topics]
        kept = [(name, self.history.batches(name), self.state.topics.by_name[name].history) for name in names]
        return look_up(kept, selector.where, history)

    def run_search(self, key: Hashable, search: Search, on_found: OnFound, on_done: Then) -> None:
        """Run a search in the background, and pass on each batch as it is found."""
        jobs = self.state.context.jobs

        def work() -> Work[None]:
            for amount, found in search:
                if found:
                    on_found(*found, jobs.now)
                yield amount

        jobs.run(key, work(), lambda _, now: on_done(now))

    # Giving up topics, when a ring changes

    def suspend(self, now: float) -> None:
        """Stop writing to all logs, until each topic is opened again."""
        self.state.commits.abandon(now)
        self.state.logs.abandon_transfers()
        self.state.open_logs.suspend()

    def is_open(self, topic: str) -> bool:
        return topic in self.state.open_logs

    def close(self, topic: str, now: float) -> None:
        """Stop being the topic's writer. Its log stays, as a replica."""
        if topic in self.state.open_logs:
            self.handed_over_at = now
            self._retention.close(topic, now)

    # Running

    @property
    def is_drained(self) -> bool:
        return self.is_replicated or self.state.commits.is_idle or self.is_unwritable

    def has_work(self, now: float) -> bool:
        has_job = self._memory is not None and self.storage.has_job(now)
        return has_job or self.state.commits.has_work or bool(self._table.ready) or self._health.has_news

    def advance(self, now: float) -> None:
        """Act on what storage and the replicas have done. Storage in memory does its job here as well."""
        self._advance(now)
        if self._memory and self.storage.has_job(now):
            self.storage.finish_job(self._memory.run(self.storage.take_job(now)), now)
            self._advance(now)

    def _advance(self, now: float) -> None:
        self.state.now = now
        if self._health.has_news:
            self._health.report(now)
        if self.state.open_logs.grown:
            self._retention.trim_grown(now)
        self.state.commits.advance(now)
        if self._table.ready:
            self._table.start_reads()

    def review(self, now: float) -> None:
        """Act on what only the passing of time changes."""
        self.replay_buffer.expire(now)
        self.retained.expire(now)
        if self.is_persistent:
            self.state.now = now
            self.storage.reservations.topics = len(self.state.logs.by_topic)
            self._writer.create_deferred_logs()
            self.space_waiters = {each: None for each in self.space_waiters if each(now)}
            self.offsets.expire(now)
            self._retention.review(now)
            self.recovery.review(now)

    def status(self, now: float) -> dict[str, Any]:
        problem = self.storage.problem or self._health.trouble
        store = {"bytes": self.state.logs.bytes, "problem": problem, "damaged": self._health.damaged}
        return {"store": store, "durable": LazyList(self.offsets.listing(now))} if self.is_persistent else {}
