"""Sets aside the messages that cannot be delivered: they stay on the disk, and their topic goes on.

Each time is logged, and makes `flush` fail. Subscribers that may have missed such a message get a gap with
the topic's next message. Its count is written in the same commit, and is unknown unless it is certain.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Final

from pubsub_udp.client.failures import Failures, unconfirmed
from pubsub_udp.client.spool.inventory import Inventory
from pubsub_udp.client.spool.storage import LostCounts, Row
from pubsub_udp.client.spool.topic import SpooledTopic
from pubsub_udp.client.stream import MESSAGES_PER_BATCH
from pubsub_udp.errors import UnconfirmedMessage
from pubsub_udp.transport.node import Logger
from pubsub_udp.wire.attributes import decode_attributes
from pubsub_udp.wire.batch import UNKNOWN_COUNT

BYTES_AT_ONCE: Final = 1 << 20


class SetAside:
    def __init__(self, inventory: Inventory, failures: Failures, log: Logger) -> None:
        self._inventory = inventory
        self._storage = inventory.storage
        self._failures = failures
        self._log = log

    def for_absent_recipient(self, topic: SpooledTopic, cause: str) -> None:
        """Set aside the first message, and those for its recipient that follow, unless one has been sent."""
        stream = topic.oldest
        rows = self._first_rows(topic, 2)
        if rows[-1].key > stream.key(stream.sent):
            first, *later = self._first_rows(topic)
            alike = takewhile(lambda row: row.recipient == first.recipient and not row.is_damaged, later)
            self._move(topic, [first, *alike], cause)
        else:
            self._move(topic, rows[:1], cause)

    def damaged(self, topic: SpooledTopic) -> None:
        """Set aside the damaged messages with which the topic begins."""
        if rows := list(takewhile(lambda row: row.is_damaged, self._first_rows(topic))):
            # A damaged row's count and recipient cannot be trusted, and a sent one may have arrived.
            is_certain = rows[0].key > topic.oldest.key(topic.oldest.sent) and not any(
                row.dropped or row.recipient for row in rows
            )
            missed = len(rows) if is_certain else UNKNOWN_COUNT
            self._move(topic, rows, f"damaged on the disk, on {topic.topic!r}", missed)

    def sent_under_old_name(self, topic: SpooledTopic, index: int) -> None:
        """Set aside the messages up to the index, which could arrive twice if they got new ids."""
        stream = topic.oldest
        cause = (
            f"sent on {topic.topic!r} as {topic.name!r}, which the broker now refuses,"
            " so resending could deliver twice"
        )
        while stream.count and (
            rows := [row for row in self._first_rows(topic) if row.key <= stream.key(index)]
        ):
            self._move(topic, rows, cause, UNKNOWN_COUNT)

    def _first_rows(self, topic: SpooledTopic, count: int = MESSAGES_PER_BATCH) -> list[Row]:
        if rows := topic.first_rows(count, BYTES_AT_ONCE):
            return rows
        raise self._storage.damage("it lacks messages that it had")

    def _move(self, topic: SpooledTopic, rows: Sequence[Row], cause: str, missed: int = 0) -> None:
        """Set aside these rows, which are the topic's first."""
        weight, last = sum(row.weight for row in rows), rows[-1].key
        lost = self._counts_after(topic, last, missed) if missed else None
        self._storage.set_aside(topic.oldest, rows[0].key, last, cause, lost)
        if lost:
            self._inventory.untold = dict(lost.untold)
        self._inventory.set_aside_weight += weight
        messages = [
            UnconfirmedMessage(topic.topic, row.payload, decode_attributes(row.attributes)) for row in rows
        ]
        title = self._storage.title
        error = unconfirmed(messages, f"{cause}; set aside in {title}, which `pubsub-udp spool` shows")
        self._log.warning("%s", error)
        self._failures.add_recent(topic, error)
        topic.subtract(topic.oldest, len(rows), weight)
        topic.confirmed = last

    def _counts_after(self, topic: SpooledTopic, key: int, missed: int) -> LostCounts:
        """Give the count to the next message for all subscribers, or keep it until there is one."""
        untold = self._inventory.untold
        for _, row in topic.rows():
            if row.key > key and not (row.is_damaged or row.recipient):
                return LostCounts({row.key: missed}, untold)
        return LostCounts({}, untold | {topic.topic: min(untold.get(topic.topic, 0) + missed, UNKNOWN_COUNT)})
