"""Serves the core's requests about subscriptions: attach, detach, commit, delete, list, and report a loss.

A subscription that returns finds its committed offsets by its key, and is read on from them. If it may have
missed messages that no log can account for, it gets a gap of unknown size first.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.offset_table import OffsetTable
from pubsub_udp.broker.log.readers import CatchUpScheduler
from pubsub_udp.broker.log.registry import RegisteredSubscription, durable_key, transient_key
from pubsub_udp.broker.log.rewind import rewind
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import SHARE_PREFIX, spans_owners
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Code, Consumed, GapNotice, GapReason, Subscribe
from pubsub_udp.wire.copies import SubscriptionRecord

NO_STORE: Final = "it has no durable subscriptions; start it with --store DIR, or in a ring"

Remove = Callable[[Subscription, float], None]


class SubscriptionOffsets:
    def __init__(
        self, state: LogState, table: OffsetTable, is_persistent: bool, has_every_message: bool
    ) -> None:
        self.registry = state.registry
        self._state = state
        self.table = table
        self._is_persistent = is_persistent
        self._has_every_message = has_every_message
        self._attached: dict[Subscription, RegisteredSubscription] = {}
        self._unwritten: set[int] = set()  # the keys of new durable subscriptions
        self._last_loss: tuple[float, Callable[[str], bool], int] = -NEVER, lambda _: False, 0

    # Durable subscriptions, by name

    def exists(self, durable: str) -> bool:
        return durable_key(durable) in self.registry.by_key

    def is_written(self, durable: str) -> bool:
        """Return whether the store has the subscription's record, so that it outlives a crash."""
        return durable_key(durable) not in self._unwritten

    def holder_of(self, durable: str) -> Subscription | None:
        known = self.registry.by_key.get(durable_key(durable))
        return known.subscription if known else None

    def owner_of(self, durable: str) -> str:
        """Return the name of the client key that made the subscription, or "" if there is none."""
        known = self.registry.by_key.get(durable_key(durable))
        return known.record.owner if known and not known.has_expired else ""

    def record_of(self, durable: str) -> SubscriptionRecord | None:
        known = self.registry.by_key.get(durable_key(durable))
        return known.record if known else None

    def is_shared(self, durable: str) -> bool:
        """Return whether the subscription exists, and a named group was the last to use it."""
        known = self.registry.by_key.get(durable_key(durable))
        return known is not None and not known.has_expired and known.client.startswith(SHARE_PREFIX)

    def shared_durables(self) -> list[str]:
        names = (each.record.durable for each in self.registry.by_key.values())
        return [name for name in names if name and self.is_shared(name)]

    def has_unread(self, durable: str) -> bool:
        key, logs = durable_key(durable), self._state.logs
        peeked = map(logs.by_topic.peek, filter(None, logs.topics_with_offset(key)))
        return any(log.committed.get(key, log.end) < log.end for log in peeked)

    def refusal(self, request: Subscribe, where: Filter) -> Answer | None:
        """Return why the durable subscription cannot be had, or None."""
        if not self._is_persistent:
            return Code.UNSUPPORTED, NO_STORE
        known = self.registry.by_key.get(durable_key(request.durable))
        if known is None or known.has_expired:
            return self._state.context.limits.refusal("max_durable", self.registry.durable_count + 1)
        if known.patterns.keys() == set(request.patterns) and known.record.where == str(where):
            return None
        selected = ", ".join(known.patterns) + (f" where {known.where}" if known.where else "")
        cure = "ask for that, or delete it"
        return Code.INVALID, f"the durable subscription {request.durable!r} is for {selected}; {cure}"

    def commit(self, request: Consumed) -> None:
        """Move the subscription's offsets forward to what its client has consumed."""
        key = durable_key(request.durable)
        for topic, log_id, offset in request.marks:
            open_log = self._state.open_logs.get(topic)
            if not open_log or open_log.log.head.log != log_id:
                continue
            if open_log.log.committed.get(key, offset) < offset <= open_log.log.end:
                self.table.move(open_log, key, offset)
                if reader := open_log.readers.get(key):
                    reader.next = max(reader.next, offset)

    def delete(self, durable: str) -> Answer:
        if not self._is_persistent:
            return Code.UNSUPPORTED, NO_STORE
        known = self.registry.by_key.get(durable_key(durable))
        if known is None:
            return Code.NOT_SUBSCRIBED, ""
        if known.subscription:
            return Code.INVALID, f"the client {known.client!r} is using it; stop or evict that first"
        self.table.unregister(known)
        return DONE

    def listing(self, now: float) -> Iterator[dict[str, Any] | None]:
        """Yield a row for each durable subscription, and None where the caller may pause."""
        for each in list(self.registry.by_key.values()):
            if not each.record.durable or each.has_expired:
                yield None
                continue
            unread = 0
            for topic in self._state.logs.topics_with_offset(each.key):
                if topic in self._state.open_logs:
                    log = self._state.logs.by_topic.peek(topic)
                    unread += log.end - max(log.committed.get(each.key, log.end), log.head.start)
                yield None
            yield {
                "name": each.record.durable,
                "patterns": list(each.patterns),
                "filter": each.record.where or None,
                "client": each.client if each.subscription else None,
                "key": each.record.owner or None,
                "unread": unread,
                "idle_s": 0 if each.subscription else round(max(0.0, now - each.used_at) + each.downtime, 1),
                "expiry_s": each.record.expiry_s or self._state.settings.durable_expiry or None,
            }

    # Subscriptions that come and go

    def attach(self, subscription: Subscription, request: Subscribe, now: float) -> bool:
        """Start reading from its offsets. Return whether it is new, and so gets its history or a replay."""
        if not (self._has_every_message or request.durable or subscription.starts_from_a_time):
            return True
        session, durable = subscription.session, request.durable
        key = durable_key(durable) if durable else transient_key(session, request.subscription)
        known = self.registry.by_key.get(key)
        self._state.context.jobs.finish((self.table, key), now)  # Drop a deleted namesake's offsets first.
        if known:
            self.registry.remove(known)
        owner = session.key_name or (known.record.owner if known else "")
        patterns, where = request.patterns, str(subscription.where)
        record = SubscriptionRecord(
            key, durable, subscription.client, patterns, where, request.expiry_s, owner=owner
        )
        registered = self._attached[subscription] = self.registry.add(record, now, subscription)
        scheduler = CatchUpScheduler(subscription, self._state.storage, self.table.ready)
        self.table.schedulers[subscription] = scheduler
        is_unknown = known is None or known.has_expired
        if durable:
            subscription.since = registered.since = known.since if known else subscription.since
            subscription.owed_from = registered.owed_from = (known or subscription).owed_from
        if durable and is_unknown:
            self._unwritten.add(key)
            self._state.storage.when_written(lambda _: self._unwritten.discard(key))
        lost_at, is_affected, reason = self._last_loss
        gap = known.record.gap if known else 0
        if durable and not known and self.registry.may_have_lost_records(now):
            gap = GapReason.STORE_DAMAGED
        elif request.standing_us and registered.is_stored and not known:
            gap = GapReason.SUBSCRIPTION_EXPIRED
        elif request.standing_us and not registered.is_stored and subscription.since < lost_at:
            gap = reason if any(map(is_affected, registered.patterns)) else 0
        if gap:
            self.registry.report_gap(registered, gap)
        topics = self._state.logs.topics_with_offset(key)
        resumed = self.table.ready_logs(filter(registered.includes, topics))
        for open_log in resumed:
            self.table.add_reader(open_log, registered)
        self.ensure_offsets(subscription, bool(request.standing_us) and not gap)
        is_first_request = not durable and not request.standing_us  # Its answer may have been lost.
        return is_first_request or (is_unknown and not resumed)

    def ensure_offsets(self, subscription: Subscription, is_returning: bool) -> None:
        """Give offsets at once to a subscription without a stored record, since it is known only by them."""
        if (registered := self._attached.get(subscription)) and not registered.is_stored:
            for open_log in self.table.ready_logs(registered.patterns):
                if registered.key not in open_log.log.committed:
                    if is_returning:
                        subscription.report_gap(open_log.log.topic, GapNotice(GapReason.SUBSCRIPTION_EXPIRED))
                    self.table.assign(open_log, [registered])

    def set_expiry(self, subscription: Subscription, expiry_s: int) -> None:
        if (registered := self._attached.get(subscription)) and registered.record.expiry_s != expiry_s:
            registered.record = registered.record._replace(expiry_s=expiry_s)
            self.registry.save(registered)

    def start_from(self, subscription: Subscription, since: float, now: float) -> None:
        """Give a new subscription what the logs have from that time on."""
        rewind(self._state, self.table, self._attached[subscription], subscription, since, now)

    def put_history(self, subscription: Subscription, topic: str, batch: Batch, now: float) -> None:
        """Deliver a batch of history, and move the offset back to it, so that a crash does not lose it."""
        registered, open_log = self._attached[subscription], self._state.open_logs.get(topic)
        if open_log and open_log.is_ready and open_log.log.head.log == batch.log_id:
            if registered.key not in open_log.log.committed:
                self.table.assign(open_log, [registered])
            reader = open_log.readers[registered.key]
            if batch.offset >= reader.start:
                return  # The reader delivers it.
            reader.note_history(batch)
            if batch.offset < open_log.log.committed[registered.key]:
                self.table.move(open_log, registered.key, batch.offset)
        subscription.put(topic, batch, now, is_history=True)

    def detach(self, subscription: Subscription, now: float) -> None:
        """Stop reading for a subscription whose client has left. Only a durable one keeps its offsets."""
        if not (registered := self._attached.pop(subscription, None)):
            return
        scheduler, key = self.table.schedulers.pop(subscription), registered.key
        for topic, reader in list(scheduler.readers.items()):
            open_log = self._state.open_logs.active[topic]
            offset = open_log.log.committed[key]
            if registered.record.durable and open_log.is_ready and reader.reached(offset) > offset:
                self.table.move(open_log, key, reader.reached(offset))  # Skip what its filter left out.
            open_log.close_readers([key], now)
        registered.subscription, registered.used_at = None, now
        if not registered.record.durable:
            self.table.unregister(registered)
        else:
            self.registry.save(registered)
            if reason := subscription.undelivered_gap_reason:
                self.registry.report_gap(registered, reason)

    def expire(self, now: float) -> None:
        """Remove the subscriptions that are overdue. A durable one leaves a record, for its client's gap."""
        for each in self.registry.overdue(now):
            self.table.unregister(each)
            if each.record.durable and not each.has_expired:
                record = each.record._replace(gap=GapReason.SUBSCRIPTION_EXPIRED)
                self.registry.add(record, now).downtime = each.downtime

    def replace_stored(self, records: Iterable[SubscriptionRecord], unsubscribe: Remove, now: float) -> None:
        """Adopt the records of a ring that this broker joins. A client that is not among them has left."""
        wanted, by_key = {record.key: record for record in records}, self.registry.by_key
        for stale in [each for each in by_key.values() if each.is_stored and each.key not in wanted]:
            if stale.subscription:
                unsubscribe(stale.subscription, now)
            if stale.key in by_key:
                self.registry.remove(stale)
        for key, record in wanted.items():
            if key not in by_key:
                self.registry.add(record, now - record.idle_s)

    # Reporting that confirmed messages may have been lost

    def note_loss(self, is_affected: Callable[[str], bool], reason: int, now: float) -> None:
        """Keep a gap for the subscriptions without a stored record that return from before now."""
        self._last_loss = now, is_affected, reason

    def suspect_loss(self, is_affected: Callable[[str], bool], reason: int, now: float) -> None:
        """Give a gap to every subscription that may include an affected topic, now or when it returns."""
        self.note_loss(is_affected, reason, now)
        for each in self.registry.by_key.values():
            if any(spans_owners(pattern) or is_affected(pattern) for pattern in each.patterns):
                self.registry.report_gap(each, reason)

    def report_gap_to_absent(
        self, topic: str | None, reason: int, made_before: float = NEVER, made_after: float = -NEVER
    ) -> None:
        """Keep a gap for the subscriptions without a client that were made between those times."""
        durable = (each for each in self.registry.by_key.values() if each.record.durable)
        for each in durable if topic is None else self.registry.including(topic):
            if not each.subscription and made_after <= each.since and each.owed_from <= made_before:
                self.registry.report_gap(each, reason)

    def report_gap_to_watchers(self, prefix: str, is_ours_to_warn: Callable[[str], bool]) -> None:
        """Give a gap to the subscriptions of those clients that have a pattern with this prefix."""
        for each in self.registry.by_key.values():
            if any(pattern.startswith(prefix) for pattern in each.patterns) and is_ours_to_warn(each.client):
                self.registry.report_gap(each, GapReason.CUT_OFF)

    def report_damaged_history(self, subscription: Subscription, count: int) -> None:
        """Give a new subscription a gap for each topic whose last `count` messages are not all there."""
        for topic, hole_end in list(self._state.history.damaged.items()):
            intact = self._state.logs.by_topic.peek(topic).end - hole_end
            if intact >= self._state.topics.get(topic).history:
                del self._state.history.damaged[topic]
            elif intact < count and subscription.includes(topic):
                subscription.report_gap(topic, GapNotice(GapReason.STORE_DAMAGED))
