"""Keeps each topic's retained message, which is the last one that was published with `retain`.

The table is in memory. With a store, each message is also the only entry under the name `$retained/TOPIC`,
which is written in the same transaction as the message itself and read back at the start.

In a routed network several brokers may hold a value for one topic, and the newest wins. A message that is
cleared or has expired therefore leaves a *tombstone* there, which is the message without its payload.
Tombstones take only room that no message needs.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from typing import Final

from msgspec import Struct
from sortedcontainers import SortedList  # type: ignore[import-untyped]

from pubsub_udp.broker.batch import BOOKKEEPING, Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.log.history import Search
from pubsub_udp.broker.log.storage import RETAINED_PREFIX, Entry, Erase, Read, StorageQueue
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Answer
from pubsub_udp.broker.selector import Selector
from pubsub_udp.matching.names import SESSION_PREFIX, has_wildcard
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import Contents, decode_batch_head, encode_batch

EXPIRED_AT_ONCE: Final = 1000  # One review removes at most this many messages.
_ONLY_ENTRY: Final = Erase(0, 1)


class _Retained(Struct, gc=False):
    """Holds one message as it is sent to a new subscription. The garbage collector does not visit it."""

    body: bytes
    born: float
    nice: int
    expires_at: float

    def decode(self, now: float) -> Batch:
        return Batch(decode_batch_head(self.body), self.body, self.born, now, self.nice)


class RetainedMessages:
    def __init__(self, context: Context, storage: StorageQueue | None) -> None:
        """`storage` is None for a broker without a store."""
        self.bytes = 0  # of the messages, without the tombstones
        self.keeps_tombstones = False
        self.unread: set[str] = set()  # These topics' messages are still being read from the store.
        self.on_removed: Callable[[str], None] = lambda topic: None
        self._context = context
        self._storage = storage
        self._messages: dict[str, _Retained] = {}
        self._tombstones: OrderedDict[str, _Retained] = OrderedDict()  # oldest first
        self._tombstone_bytes = 0
        self._by_expiry = SortedList()
        self._names = SortedList()  # of the messages and the tombstones

    @property
    def topics(self) -> Iterable[str]:
        return self._messages.keys()

    @property
    def session_count(self) -> int:
        """Return how many of the messages are the records of MQTT sessions."""
        names, after = self._names, SESSION_PREFIX.replace("/", "0")
        return int(names.bisect_left(after) - names.bisect_left(SESSION_PREFIX))

    def __contains__(self, topic: str) -> bool:
        return topic in self._messages or topic in self.unread

    def get(self, topic: str, now: float) -> Batch | None:
        """Return the topic's message, or None if it has none or its time to live is over."""
        kept = self._messages.get(topic)
        return kept.decode(now) if kept and kept.expires_at > now else None

    def refusal(self, topic: str, size: int) -> Answer | None:
        """Return why a message of this size cannot replace the topic's. Size 0 clears, and always can."""
        kept = self._messages.get(topic)
        growth = _weight(topic, size) - (_weight(topic, len(kept.body)) if kept else 0)
        if not size or growth <= 0:
            return None
        return self._context.limits.refusal("total_retained_bytes", self.bytes + growth)

    def refusal_of(self, topic: str, batch: Batch) -> Answer | None:
        """Return why the batch's last message cannot be retained."""
        copy, is_empty = _copy_of_last(batch)
        return self.refusal(topic, 0 if is_empty else len(copy.body))

    def put(self, topic: str, batch: Batch) -> None:
        """Retain the batch's last message, or clear the topic's if that has no payload."""
        self._replace(topic, *_copy_of_last(batch))

    def merge(self, topic: str, batch: Batch) -> None:
        """Retain the last message of another broker's batch, unless a newer one is known here.

        That broker has confirmed it, so it cannot be refused. Over the limit it leaves only a tombstone.
        """
        copy, is_empty = _copy_of_last(batch)
        known = self._messages.get(topic) or self._tombstones.get(topic)
        if known and not copy.is_newer_than(known.decode(0.0)):
            return
        if not is_empty and self.refusal(topic, len(copy.body)):
            copy, is_empty = _tombstone_of(copy), True
        self._replace(topic, copy, is_empty)

    def remove(self, topic: str) -> None:
        """Forget the topic's message, and leave no tombstone."""
        if self._forget(topic):
            self._erase(topic)
            self.on_removed(topic)

    def search(self, selector: Selector, now: float, for_peer: bool) -> Search:
        """Find what is retained now on the selector's topics. They are matched as the search runs.

        Another broker also gets tombstones. Nobody gets a session's record.
        """
        messages = self._candidates(self._messages, selector)
        tombstones = self._candidates(self._tombstones, selector) if for_peer else {}

        def steps() -> Search:
            for topic, kept in chain(messages.items(), tombstones.items()):
                if not selector.includes(topic) or topic.startswith(SESSION_PREFIX):
                    yield 1, None
                elif kept.expires_at > now:
                    yield 1, (topic, kept.decode(now))
                elif for_peer:
                    yield 1, (topic, _tombstone_of(kept.decode(now)))

        return steps()

    def _candidates(self, table: dict[str, _Retained], selector: Selector) -> dict[str, _Retained]:
        """Return a copy of the entries under the levels that each pattern has before its first wildcard."""
        topics: list[str] = []
        for parent, is_wild in dict.fromkeys(map(_literal_start, selector.patterns)):
            if parent is None:
                return dict.copy(table)
            topics += [parent, *self._names.irange(f"{parent}/", f"{parent}0")] if is_wild else [parent]
        return {topic: table[topic] for topic in topics if topic in table}

    def expire(self, now: float) -> None:
        for _ in range(EXPIRED_AT_ONCE):
            if not self._by_expiry or self._by_expiry[0][0] > now:
                return
            topic = self._by_expiry[0][1]
            self._replace(topic, _tombstone_of(self._messages[topic].decode(now)), True)

    def load(self, topic: str) -> None:
        """Read the topic's message from the store."""
        assert self._storage
        self.unread.add(topic)
        self._storage.read(Read(RETAINED_PREFIX + topic, *_ONLY_ENTRY, 1), partial(self._on_read, topic))

    def _on_read(self, topic: str, entries: list[Entry], now: float) -> None:
        if topic not in self.unread:  # It was replaced meanwhile.
            return
        self.unread.remove(topic)
        if entries and (entry := entries[0]).body:
            batch = Batch(decode_batch_head(entry.body), entry.body, entry.born, now, entry.nice)
            self._enter(topic, *_copy_of_last(batch))
        elif entries:
            self._erase_if_unused(topic, now)
        if topic not in self._messages:
            self.on_removed(topic)

    def _replace(self, topic: str, copy: Batch, is_empty: bool) -> None:
        if is_empty and (not self.keeps_tombstones or topic.startswith(SESSION_PREFIX)):
            self.remove(topic)
            return
        self._forget(topic)
        self._write(topic, Entry(*_ONLY_ENTRY, copy.body, copy.born, copy.nice, True))
        self._enter(topic, copy, is_empty)
        if is_empty:
            self.on_removed(topic)

    def _enter(self, topic: str, copy: Batch, is_empty: bool) -> None:
        weight = _weight(topic, len(copy.body))
        self._names.add(topic)
        if is_empty:
            self._tombstones[topic] = _Retained(copy.body, copy.born, copy.nice, NEVER)
            self._tombstone_bytes += weight
        else:
            self._messages[topic] = _Retained(copy.body, copy.born, copy.nice, copy.expires_at)
            self.bytes += weight
            if copy.expires_at < NEVER:
                self._by_expiry.add((copy.expires_at, topic))
        limit = self._context.settings.total_retained_bytes
        while self._tombstones and self.bytes + self._tombstone_bytes > limit:
            self.remove(next(iter(self._tombstones)))

    def _forget(self, topic: str) -> bool:
        """Take the topic out of memory, and return whether the store may have an entry for it."""
        if kept := self._messages.pop(topic, None):
            self.bytes -= _weight(topic, len(kept.body))
            self._by_expiry.discard((kept.expires_at, topic))
        elif kept := self._tombstones.pop(topic, None):
            self._tombstone_bytes -= _weight(topic, len(kept.body))
        self._names.discard(topic)
        was_unread = topic in self.unread
        self.unread.discard(topic)
        return kept is not None or was_unread

    def _write(self, topic: str, entry: Entry) -> None:
        if self._storage:
            self._storage.changes.entries.append((RETAINED_PREFIX + topic, _ONLY_ENTRY))
            self._storage.add_entry(RETAINED_PREFIX + topic, entry)

    def _erase(self, topic: str) -> None:
        """Empty the entry first. The store erases apart from the transaction, so a crash can undo that."""
        if self._storage:
            self._write(topic, Entry(*_ONLY_ENTRY, b"", 0.0, 0, True))
            self._storage.when_written(partial(self._erase_if_unused, topic))

    def _erase_if_unused(self, topic: str, now: float) -> None:
        if self._storage and topic not in self._messages and topic not in self._tombstones:
            self._storage.changes.entries.append((RETAINED_PREFIX + topic, _ONLY_ENTRY))


def _literal_start(pattern: str) -> tuple[str | None, bool]:
    """Return the levels before the first wildcard, or None if there are none, and whether there is one."""
    levels = list(takewhile(lambda level: not has_wildcard(level), pattern.split("/")))
    return "/".join(levels) if levels else None, has_wildcard(pattern)


def _weight(topic: str, size: int) -> int:
    return len(topic) + size + BOOKKEEPING


def _copy_of_last(batch: Batch) -> tuple[Batch, bool]:
    """Return the batch's last message as a retained copy, and whether its payload is empty."""
    head = batch.head
    payload, attributes = OpenedBatch(batch).last_message
    handling = head.handling._replace(recipient=None, dropped=0, retain=True, is_retained_copy=True)
    contents = Contents([payload], [attributes] if attributes else ())
    body = encode_batch(head.stream, head.last, 0, head.publisher.encode(), contents, handling)
    born = batch.born + head.last_delay_us / 1e6
    return Batch(decode_batch_head(body), body, born, batch.arrived, batch.nice), not payload


def _tombstone_of(copy: Batch) -> Batch:
    head = copy.head
    handling = head.handling._replace(ttl_us=None)
    body = encode_batch(head.stream, head.last, 0, head.publisher.encode(), Contents([b""]), handling)
    return replace(copy, head=decode_batch_head(body), body=body)
