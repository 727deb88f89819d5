"""Writes what the exchange does into the logs of the topics that this broker owns."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.journal.disk import Contents, Disk, Entry, Read
from pubsub_udp.broker.journal.ledger import Ledger, batch_of
from pubsub_udp.broker.journal.logs import Logs
from pubsub_udp.broker.journal.owned import Owned
from pubsub_udp.broker.journal.subscribers import Subscribers
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.transport.node import Log as Logger
from pubsub_udp.wire.control import DEFAULT_HISTORY, Code
from pubsub_udp.wire.ring import LogHead

HISTORY_READ: Final = 1 << 20
SWEEP_INTERVAL: Final = 10.0  # for what only time changes


class Journal:
    def __init__(
        self, exchange: Exchange, contents: Contents, has_store: bool, random: Random, logger: Logger
    ) -> None:
        self.has_store = has_store
        self.tracks_all = True  # or only the durable subscriptions
        self.disk = Disk()
        self.logs = Logs(exchange.settings, self.disk, contents)
        self.ledger = Ledger(self.logs, self._on_kept)
        self.owned: dict[str, Owned] = {}
        self.touched: dict[str, None] = {}  # topics whose places or start may have to move
        self.subscribers = Subscribers(self, exchange, contents)
        self.opening = 0  # topics whose history is being read
        self._exchange = exchange
        self._random = random
        self._logger = logger
        self._grown: dict[str, None] = {}
        self._known_problem: str | None = None
        self._topic_bytes = exchange.settings.retention_bytes
        self._sweep_at = 0.0
        self._now = 0.0

    @property
    def has_work(self) -> bool:
        return self.ledger.has_work or self.subscribers.has_work or self.disk.problem != self._known_problem

    def obstacle(self, topic: str | None) -> str | None:
        if self.disk.problem:
            return f"the broker's store cannot be written ({self.disk.problem})"
        owned = self.owned.get(topic or "")
        is_opening = self.opening if topic is None else owned and not owned.has_history
        return "the broker is reading its store" if is_opening else None

    def open(self, topic: str, now: float) -> None:
        """Makes this broker the writer of a log that it holds."""
        log = self.logs.by_topic[topic]
        self.ledger.amend(topic, log.head)
        self.touched[topic] = None
        if owned := self.owned.get(topic):
            owned.is_writable = True
            self.subscribers.on_opened(owned)
            return
        owned = self.owned[topic] = Owned(log, now)
        if log.head.exists:
            self._exchange.restore_topic(
                topic, None if log.head.history == DEFAULT_HISTORY else log.head.history
            )
        self.opening += 1
        self._read_history(
            owned, log.head.history_start if self._exchange.topic(topic).history else log.end, now
        )

    def suspend(self, now: float) -> None:
        """Until each topic is opened again."""
        self.ledger.abandon(now)
        self.logs.abandon_transfers()
        for owned in self.owned.values():
            owned.is_writable = False

    def close(self, topic: str, now: float) -> None:
        if owned := self.owned.pop(topic, None):
            self.touched.pop(topic, None)
            self._grown.pop(topic, None)
            self.subscribers.on_closed(owned, now)
            self._exchange.forget_topic(topic)

    def on_topic(self, topic: str, history: int | None, present: bool) -> None:
        if topic not in self.owned:
            self.ledger.amend(topic, LogHead(self._random.getrandbits(64) or 1, True, DEFAULT_HISTORY))
            self.owned[topic] = Owned(self.logs.by_topic[topic], self._now)
            self.owned[topic].has_history = True
            if history is None:
                return
        log = self.owned[topic].log
        head = log.head._replace(exists=present, history=DEFAULT_HISTORY if history is None else history)
        self.ledger.amend(topic, head if present else head._replace(start=log.end, history_start=log.end))
        self.touched[topic] = None

    def append(self, topic: str, batch: Batch, is_own: bool, receipt: Receipt | None, now: float) -> Batch:
        """Returns it with its offset."""
        owned = self.owned.get(topic)
        if owned is None or not owned.is_writable:
            return batch
        self.subscribers.give_places(owned)
        self.touched[topic] = self._grown[topic] = None
        return self.ledger.append(owned.log, batch, is_own, receipt)

    def reached(self, topic: str, stream: int) -> int:
        return self.owned[topic].log.cursors.get(stream, 0) if topic in self.owned else 0

    def end_stream(self, topic: str, stream: int) -> None:
        if owned := self.owned.get(topic):
            owned.ended[stream] = self.touched[topic] = None

    def when_kept(self, then: Callable[[int, float], None], now: float) -> None:
        """`then` gets OK once all changes so far are kept, or UNAVAILABLE."""
        receipt: Receipt = Receipt(lambda now: then(receipt.code, now))
        self.ledger.hold_until_kept(receipt)
        if self.disk.problem or not self.disk.is_writing:
            receipt.release(now, Code.UNAVAILABLE if self.disk.problem else Code.OK)
        else:
            self.disk.when_written(receipt.release)

    def advance(self, now: float) -> None:
        self._now = now
        if self.disk.problem != self._known_problem:
            self._note_problem(now)
        while self._grown:
            owned = self.owned[self._grown.popitem()[0]]
            if owned.forced_start(self._exchange, self._topic_bytes, now) > owned.log.head.start:
                self._tidy(owned, now)
        self.ledger.advance(now)
        self.subscribers.read()

    def review(self, now: float) -> None:
        if self.disk.problem:
            return
        self.subscribers.review(now)
        settings = self._exchange.settings
        if now >= self._sweep_at:
            self._sweep_at = now + min(SWEEP_INTERVAL, settings.retention_age / 8, settings.grace / 4)
            self._share_out_bytes()
            for topic, owned in self.owned.items():
                if owned.is_open:
                    self.subscribers.sweep(owned, now)
                if owned.log.extents.steps or not owned.log.head.exists:
                    self.touched[topic] = None
        elif self.touched:
            self._share_out_bytes()
        touched, self.touched = self.touched, {}
        for topic in touched:
            self._tidy(self.owned[topic], now)

    def add_rows(self, status: dict[str, Any], now: float) -> None:
        status["store"] = {"bytes": self.logs.bytes, "problem": self.disk.problem}
        status["durable"] = self.subscribers.listing(now)

    def _tidy(self, owned: Owned, now: float) -> None:
        log, topic = owned.log, owned.log.topic
        if not owned.is_open:
            self.touched[topic] = None
            return
        moved = owned.moved_places()
        head = owned.trimmed_head(moved, self._exchange, self._topic_bytes, now)
        if moved or owned.ended or head != log.head:
            self.ledger.amend(topic, head, moved, (), list(owned.ended))
            owned.ended = {}
        if owned.kept_end < log.end or any(log.places[key] < log.end for key in owned.readers):
            self.touched[topic] = None
        elif (
            not head.exists
            and not log.places
            and self.ledger.is_kept(topic)
            and self.ledger.copies.are_all_current(log)
        ):
            # Until every copy knew that it was dropped, an older one could have brought it back.
            self.close(topic, now)
            self.ledger.amend(topic, head._replace(log=0))

    def _share_out_bytes(self) -> None:
        """Over the limit for all together, the largest logs are cut to one size."""
        settings = self._exchange.settings
        sizes = sorted(owned.log.extents.bytes for owned in self.owned.values() if owned.log.extents.bytes)
        left, self._topic_bytes = settings.total_retention_bytes, settings.retention_bytes
        for position, size in enumerate(sizes):
            if size * (len(sizes) - position) > left:
                self._topic_bytes = min(self._topic_bytes, left // (len(sizes) - position))
                self.touched |= dict.fromkeys(self.owned)
                return
            left -= size

    def _read_history(self, owned: Owned, start: int, now: float) -> None:
        log = owned.log
        if self.owned.get(log.topic) is owned and start < log.end:
            self.disk.read(Read(log.topic, start, log.end, HISTORY_READ), partial(self._on_history, owned))
            return
        self.opening -= 1
        if self.owned.get(log.topic) is owned:
            owned.has_history = True
            self.subscribers.on_opened(owned)

    def _on_history(self, owned: Owned, entries: list[Entry], now: float) -> None:
        log, exchange = owned.log, self._exchange
        for entry in entries if self.owned.get(log.topic) is owned else ():
            batch = batch_of(entry, log, now)
            if entry.is_own and batch.head.handling.recipient is None:
                exchange.history.add(log.topic, batch, exchange.topic(log.topic).history)
        self._read_history(owned, entries[-1].end if entries else log.end, now)

    def _on_kept(self, topic: str, end: int, batch: Batch | None, now: float) -> None:
        if owned := self.owned.get(topic):
            owned.kept_end = end
            self.subscribers.on_kept(owned, batch, now)

    def _note_problem(self, now: float) -> None:
        self._known_problem = self.disk.problem
        if self.disk.problem:
            self._logger.warning("%s; nothing is confirmed until it can", self.obstacle(None))
            self.ledger.fail_receipts(now)
        else:
            self._logger.warning("the broker's store can be written again")
