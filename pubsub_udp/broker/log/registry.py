"""Lists the subscriptions that logs are kept for, also while their clients are not here.

Each has a 64-bit key, under which logs hold its committed offsets. A durable or wildcard subscription also
has a stored record, since it must find new topics. Any other is known only by its offsets after a restart.
A routed network's peer has a stored record too, with a durable key but no durable name (`peer_offsets.py`).
"""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from heapq import nsmallest
from itertools import chain
from typing import Final

from pubsub_udp.broker.cluster import SubscriptionEvent
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.idle_topics import IdleTopics
from pubsub_udp.broker.log.storage import DURABLE_BIT, StorageQueue, StoredSubscription
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.matching.filter_syntax import parse_written_filter
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.matching.names import spans_owners
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import GapNotice, GapReason
from pubsub_udp.wire.copies import SubscriptionRecord

REMEMBER_EXPIRED: Final = 30 * 86400.0
DOWNTIME_SHARE: Final = 1 / 16
MAX_EXPORTED_DOWNTIME: Final = 86400.0


def _hashed(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def durable_key(name: str) -> int:
    return _hashed(name) | DURABLE_BIT


def transient_key(session: Session, number: int) -> int:
    """Return the key of a subscription that ends with its client."""
    return _hashed(f"{session.instance}/{number}/{session.name}") & ~DURABLE_BIT


class RegisteredSubscription(Selector):
    def __init__(self, record: SubscriptionRecord, used_at: float) -> None:
        super().__init__(record.client, record.patterns, parse_written_filter(record.where))
        self.record = record
        self.key = record.key
        self.used_at = used_at
        self.downtime = 0.0  # idle time from before a reboot, which is shown but does not lead to expiry
        self.since = -NEVER  # when it was made, if that was in this run of the broker
        self.owed_from = -NEVER  # This is earlier than `since` if it has started from a time.
        self.subscription: Subscription | None = None
        self.is_peer = bool(record.key & DURABLE_BIT) and not record.durable
        self.is_stored = self.is_peer or bool(record.durable) or any(map(spans_owners, record.patterns))
        # With a filter, it has an offset in a log only from a batch that matches until it has caught up.
        # Otherwise each topic would have to keep an offset for each subscription.
        self.offset_filter = self.where if self.is_stored else EVERYTHING

    @property
    def has_expired(self) -> bool:
        return self.record.gap == GapReason.SUBSCRIPTION_EXPIRED


class SubscriptionRegistry:
    def __init__(self, context: Context, idle: IdleTopics, storage: StorageQueue, lost_at: float) -> None:
        self._context = context
        self._idle = idle
        self.by_key: dict[int, RegisteredSubscription] = {}
        self.version = 0  # It changes whenever `index` does.
        self.durable_count = 0  # A refusal at `max_durable` must not have to go through them all.
        self.lost_at = lost_at  # when damage last cost the store records
        self._storage = storage
        self.index: SubscriptionIndex[RegisteredSubscription] = SubscriptionIndex()
        self._due_at = 0.0  # None is overdue before this.
        self._started_at = 0.0

    def restore(self, stored: Iterable[StoredSubscription | None], now: float) -> None:
        self._started_at = now
        for record, used_at, downtime in filter(None, reversed(list(stored))):
            self.add(record, min(used_at, now)).downtime = downtime

    def may_have_lost_records(self, now: float) -> bool:
        """Return whether a durable subscription that is not known may be one whose record was damaged."""
        return now < self.lost_at + REMEMBER_EXPIRED

    def keeps(self, key: int, topic: str, now: float) -> bool:
        """Return whether an offset keeps messages. That of a peer may only show later what it has missed."""
        known = self.by_key.get(key)
        if known is None or not known.is_peer:
            return True
        return now < known.used_at + self._context.settings.grace or known.includes(topic)

    def including(self, topic: str) -> Iterator[RegisteredSubscription]:
        """Yield those whose patterns match the topic, once for each pattern that does."""
        return chain.from_iterable(self.index.groups_for(topic))

    def add(
        self, record: SubscriptionRecord, used_at: float, subscription: Subscription | None = None
    ) -> RegisteredSubscription:
        registered = self.by_key[record.key] = RegisteredSubscription(record._replace(idle_s=0), used_at)
        registered.subscription = subscription
        if not registered.has_expired:
            self._set_indexed(registered, True)
        self.save(registered)
        return registered

    def remove(self, registered: RegisteredSubscription) -> None:
        del self.by_key[registered.key]
        if not registered.has_expired:
            self._set_indexed(registered, False)
        if registered.is_stored:
            self._storage.changes.enrolments[registered.key] = None

    def save(self, registered: RegisteredSubscription) -> None:
        if not registered.subscription:
            self._due_at = 0.0
        if registered.is_stored:
            # One that is in use at a crash counts as idle from the next start.
            used_at = NEVER if registered.subscription else registered.used_at
            self._storage.changes.enrolments[registered.key] = StoredSubscription(registered.record, used_at)

    def report_gap(self, registered: RegisteredSubscription, reason: int) -> None:
        """Report a gap of unknown size, now or when the subscription's client returns."""
        if registered.subscription:
            registered.subscription.report_gap(next(iter(registered.patterns)), GapNotice(reason))
        elif not registered.record.gap:
            # A record with the gap SUBSCRIPTION_EXPIRED counts as dead, so a live one stores RETENTION.
            reason = GapReason.RETENTION if reason == GapReason.SUBSCRIPTION_EXPIRED else reason
            registered.record = registered.record._replace(gap=reason)
            self.save(registered)

    def export(self, now: float) -> Iterator[SubscriptionRecord]:
        """Yield the stored records, for a member of the ring that does not know them.

        That member counts all their idle time. So downtime, which a wrong clock may have made up, is cut to
        a small share of the expiry.
        """
        for each in self.by_key.values():
            if each.is_stored:
                expiry = each.record.expiry_s or self._context.settings.durable_expiry or NEVER
                downtime = min(each.downtime, expiry * DOWNTIME_SHARE, MAX_EXPORTED_DOWNTIME)
                idle = 0 if each.subscription else max(0, int(now - each.used_at))
                yield each.record._replace(idle_s=idle + (int(downtime) if each.record.durable else 0))

    def overdue(self, now: float) -> list[RegisteredSubscription]:
        """Return those that have been unused for too long, and the oldest expired ones over `max_durable`."""
        if now < self._due_at:
            return []
        absent = {each: self._expires_at(each) for each in self.by_key.values() if not each.subscription}
        self._due_at = min(absent.values(), default=NEVER)
        expired = [each for each in absent if each.has_expired]
        excess = max(0, len(expired) - self._context.settings.max_durable)
        oldest = {each.key for each in nsmallest(excess, expired, key=lambda each: each.used_at)}
        return [each for each in absent if each.key in oldest or now >= absent[each]]

    def _expires_at(self, registered: RegisteredSubscription) -> float:
        settings = self._context.settings
        if registered.is_peer and settings.routing != "ring":
            return NEVER
        if not registered.record.durable:
            return max(registered.used_at, self._started_at) + settings.grace
        if registered.has_expired:
            return registered.used_at + REMEMBER_EXPIRED
        return registered.used_at + (registered.record.expiry_s or settings.durable_expiry or NEVER)

    def _set_indexed(self, registered: RegisteredSubscription, present: bool) -> None:
        if registered.is_peer:
            return
        self.version += 1
        if durable := registered.record.durable:
            self.durable_count += 1 if present else -1
        for pattern in registered.patterns:
            (self.index.add if present else self.index.remove)(pattern, registered.offset_filter, registered)
            if durable and not spans_owners(pattern):
                (self._idle.hold if present else self._idle.release)(pattern)
            if durable:
                self._context.events.notify(SubscriptionEvent(durable, pattern, registered.where, present))
