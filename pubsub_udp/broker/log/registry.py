"""The subscriptions that logs are kept for, also while their clients are not here."""

from collections.abc import Iterator
from hashlib import blake2b
from heapq import nsmallest
from itertools import chain
from typing import Final

from pubsub_udp.broker.cluster import SubscriptionEvent
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.idle_topics import IdleTopics
from pubsub_udp.broker.log.storage import StorageQueue, StoredSubscription
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.matching.filter_syntax import parse_written_filter
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.matching.index import FilterGroup, SubscriptionIndex
from pubsub_udp.matching.names import spans_owners
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import GapNotice, GapReason
from pubsub_udp.wire.copies import SubscriptionRecord

DURABLE_BIT: Final = 1
REMEMBER_EXPIRED: Final = 30 * 86400.0


def _hashed(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def durable_key(name: str) -> int:
    return _hashed(name) | DURABLE_BIT


def passing_key(session: Session, number: int) -> int:
    """For a subscription that ends with its client."""
    return _hashed(f"{session.instance}/{number}/{session.name}") & ~DURABLE_BIT


class RegisteredSubscription(Selector):
    def __init__(self, terms: SubscriptionRecord, used_at: float) -> None:
        super().__init__(terms.client, terms.patterns, parse_written_filter(terms.where))
        self.terms = terms
        self.key = terms.key
        self.used_at = used_at
        self.since = -NEVER  # when it was made, if that was in this run of the broker
        self.subscription: Subscription | None = None
        # The others are known by their places in the logs of the topics that they name.
        self.is_stored = bool(terms.durable) or any(map(spans_owners, terms.patterns))
        # With a filter, it has a place in a log only from a batch that matches until it has caught up.
        # Otherwise each topic would have to keep a place for each subscription.
        self.place_filter = self.where if self.is_stored else EVERYTHING

    @property
    def has_expired(self) -> bool:
        return self.terms.gap == GapReason.SUBSCRIPTION_EXPIRED


class SubscriptionRegistry:
    def __init__(self, context: Context, idle: IdleTopics, disk: StorageQueue) -> None:
        self._context = context
        self._idle = idle
        self.by_key: dict[int, RegisteredSubscription] = {}
        self.version = 0  # changes when an answer of `including` may
        self.durable_count = 0  # so that a refusal at `max_durable` need not go through them all
        self._disk = disk
        self._index: SubscriptionIndex[RegisteredSubscription] = SubscriptionIndex()
        self._due_at = 0.0  # none is overdue before

    @property
    def durable(self) -> list[RegisteredSubscription]:
        return [each for each in self.by_key.values() if each.terms.durable and not each.has_expired]

    def groups_for(self, topic: str) -> list[FilterGroup[RegisteredSubscription]]:
        return self._index.groups_for(topic)

    def including(self, topic: str) -> Iterator[RegisteredSubscription]:
        """Yield those whose patterns match the topic, once for each pattern that does."""
        return chain.from_iterable(self._index.groups_for(topic))

    def add(
        self, terms: SubscriptionRecord, used_at: float, subscription: Subscription | None = None
    ) -> RegisteredSubscription:
        enrollee = self.by_key[terms.key] = RegisteredSubscription(terms._replace(idle_s=0), used_at)
        enrollee.subscription = subscription
        if not enrollee.has_expired:
            self._list(enrollee, True)
        self.save(enrollee)
        return enrollee

    def remove(self, enrollee: RegisteredSubscription) -> None:
        del self.by_key[enrollee.key]
        if not enrollee.has_expired:
            self._list(enrollee, False)
        if enrollee.is_stored:
            self._disk.changes.enrolments[enrollee.key] = None

    def save(self, enrollee: RegisteredSubscription) -> None:
        if not enrollee.subscription:
            self._due_at = 0.0
        if enrollee.is_stored:
            used_at = NEVER if enrollee.subscription else enrollee.used_at  # then the next run's start counts
            self._disk.changes.enrolments[enrollee.key] = StoredSubscription(enrollee.terms, used_at)

    def tell_gap(self, enrollee: RegisteredSubscription, reason: int) -> None:
        """Of unknown size; now, or when its client comes."""
        if enrollee.subscription:
            enrollee.subscription.report_gap(next(iter(enrollee.patterns)), GapNotice(reason))
        elif not enrollee.terms.gap:
            # That reason would mark it as expired, and this one has been made anew since.
            reason = GapReason.RETENTION if reason == GapReason.SUBSCRIPTION_EXPIRED else reason
            enrollee.terms = enrollee.terms._replace(gap=reason)
            self.save(enrollee)

    def to_pass_on(self, now: float) -> list[SubscriptionRecord]:
        return [
            each.terms._replace(idle_s=0 if each.subscription else max(0, int(now - each.used_at)))
            for each in self.by_key.values()
            if each.is_stored
        ]

    def overdue(self, started_at: float, now: float) -> list[RegisteredSubscription]:
        """Those that have been unused for too long, and the oldest expired ones over `max_durable`."""
        if now < self._due_at:
            return []
        absent = {
            each: self._expires_at(each, started_at) for each in self.by_key.values() if not each.subscription
        }
        self._due_at = min(absent.values(), default=NEVER)
        expired = [each for each in absent if each.has_expired]
        excess = max(0, len(expired) - self._context.settings.max_durable)
        oldest = {each.key for each in nsmallest(excess, expired, key=lambda each: each.used_at)}
        return [each for each in absent if each.key in oldest or now >= absent[each]]

    def _expires_at(self, enrollee: RegisteredSubscription, started_at: float) -> float:
        settings = self._context.settings
        if not enrollee.terms.durable:
            return max(enrollee.used_at, started_at) + settings.grace
        if enrollee.has_expired:
            return enrollee.used_at + REMEMBER_EXPIRED
        return enrollee.used_at + (enrollee.terms.expiry_s or settings.durable_expiry or NEVER)

    def _list(self, enrollee: RegisteredSubscription, present: bool) -> None:
        self.version += 1
        if enrollee.terms.durable:
            self.durable_count += 1 if present else -1
        for pattern in enrollee.patterns:
            (self._index.add if present else self._index.remove)(pattern, enrollee.place_filter, enrollee)
            if enrollee.terms.durable and not spans_owners(pattern):
                (self._idle.hold if present else self._idle.release)(pattern)
            if enrollee.terms.durable:
                self._context.events.notify(
                    SubscriptionEvent(enrollee.terms.durable, pattern, enrollee.where, present)
                )
