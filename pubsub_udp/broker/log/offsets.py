"""Gives each subscription a place in the logs of its topics, and brings it back there when it returns."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Final, NamedTuple

from pubsub_udp.broker.background import Work, select
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.lazy_tables import LazyList
from pubsub_udp.broker.log.catch_up import CatchUpReader, CatchUpScheduler
from pubsub_udp.broker.log.owned_log import OwnedLog
from pubsub_udp.broker.log.registry import (
    DURABLE_BIT,
    REMEMBER_EXPIRED,
    RegisteredSubscription,
    SubscriptionRegistry,
    durable_key,
    passing_key,
)
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import Contents
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import spans_owners
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Code, Consumed, GapNotice, GapReason, Subscribe
from pubsub_udp.wire.copies import CommittedOffset, SubscriptionRecord

NO_STORE: Final = "it has no durable subscriptions; start it with --store DIR, or in a ring"
DROPPED_AT_ONCE: Final = 100  # places of a subscription that ends; the rest go a slice at a time
DROP_WORK: Final = 10  # dropping a place takes as long as so many rows of a table
DOWNTIME_SHARE: Final = 1 / 16
MAX_PASSED_DOWNTIME: Final = 86400.0


class _Loss(NamedTuple):
    """Confirmed messages may have been lost. Subscriptions that return from before then get a gap."""

    noticed_at: float
    is_affected: Callable[[str], bool]
    reason: int


class SubscriptionOffsets:
    def __init__(self, state: LogState, contents: Contents, is_persistent: bool, is_complete: bool) -> None:
        self._is_persistent = is_persistent
        self._is_complete = is_complete
        self.enrolments = SubscriptionRegistry(state.context, state.topics.idle, state.disk)
        self.lost_at = contents.subscriptions_lost_at  # when damage last cost the store subscriptions
        self._state = state
        self._stored = [each for each in contents.tables.enrolments.values() if each]
        self._attached: dict[Subscription, tuple[RegisteredSubscription, CatchUpScheduler]] = {}
        self._awake: dict[CatchUpScheduler, None] = {}
        self._started_at = 0.0
        self._unwritten: set[int] = set()  # the keys of new durable subscriptions
        self._loss: _Loss | None = None
        self._downtime: dict[int, float] = {}  # by key: idle time from before a reboot, which is only shown

    @property
    def has_work(self) -> bool:
        return bool(self._awake)

    def start(self, now: float) -> None:
        self._started_at = now
        while self._stored:
            terms, used_at, downtime = self._stored.pop()
            if downtime:
                self._downtime[terms.key] = downtime
            self.enrolments.add(terms, min(used_at, now))

    def holder_of(self, durable: str) -> Subscription | None:
        enrollee = self.enrolments.by_key.get(durable_key(durable))
        return enrollee.subscription if enrollee else None

    def exists(self, durable: str) -> bool:
        return durable_key(durable) in self.enrolments.by_key

    def is_written(self, durable: str) -> bool:
        """Return whether the store has the durable subscription's record, so that it outlives a crash."""
        return durable_key(durable) not in self._unwritten

    def owner_of(self, durable: str) -> str:
        """The name of its key. Empty if it is new, or was made without one."""
        enrollee = self.enrolments.by_key.get(durable_key(durable))
        return enrollee.terms.owner if enrollee and not enrollee.has_expired else ""

    def refusal(self, request: Subscribe, where: Filter) -> Answer | None:
        """Return why the durable subscription cannot be had, or None."""
        if not self._is_persistent:
            return Code.UNSUPPORTED, NO_STORE
        known, limits = self.enrolments.by_key.get(durable_key(request.durable)), self._state.context.limits
        if known is None or known.has_expired:
            return limits.refusal("max_durable", self.enrolments.durable_count + 1)
        if known.patterns.keys() == set(request.patterns) and known.terms.where == str(where):
            return None
        terms = ", ".join(known.patterns) + (f" where {known.where}" if known.where else "")
        cure = "ask for that, or delete it"
        return Code.INVALID, f"the durable subscription {request.durable!r} is for {terms}; {cure}"

    def attach(self, subscription: Subscription, request: Subscribe, now: float) -> bool:
        """Whether it is new here, and so gets the history or the replay that it asks for."""
        if not (self._is_complete or request.durable):
            return True
        session = subscription.session
        key = durable_key(request.durable) if request.durable else passing_key(session, request.subscription)
        known = self.enrolments.by_key.get(key)
        gap = known.terms.gap if known else 0
        self._state.context.jobs.finish((self, key), now)  # the places of a namesake that was deleted
        if known:
            self.enrolments.remove(known)
        terms = SubscriptionRecord(
            key,
            request.durable,
            subscription.client,
            request.patterns,
            str(subscription.where),
            request.expiry_s,
            owner=session.key_name or (known.terms.owner if known else ""),
        )
        enrollee = self.enrolments.add(terms, now, subscription)
        if request.durable:
            subscription.since = enrollee.since = known.since if known else subscription.since
        self._attached[subscription] = (
            enrollee,
            CatchUpScheduler(subscription, self._state.disk, self._awake),
        )
        self._downtime.pop(key, None)
        if request.durable and (known is None or known.has_expired):
            self._unwritten.add(key)
            self._state.disk.when_written(lambda _: self._unwritten.discard(key))
        if request.durable and not known and self._may_be_forgotten(now):
            gap = GapReason.STORE_DAMAGED
        elif request.standing_us and enrollee.is_stored and not known:
            gap = GapReason.SUBSCRIPTION_EXPIRED
        elif (
            request.standing_us
            and self._loss
            and subscription.since < self._loss.noticed_at
            and not enrollee.is_stored
        ):
            gap = self._loss.reason if any(map(self._loss.is_affected, enrollee.patterns)) else 0
        if gap:
            self.enrolments.tell_gap(enrollee, gap)
        placed = self._placed_in(enrollee)
        for owned in placed:
            self._add_reader(owned, enrollee)
        self.ensure_offsets(subscription, bool(request.standing_us) and not gap)
        is_first_request = not request.durable and not request.standing_us  # its answer may have been lost
        return is_first_request or (not placed and (known is None or known.has_expired))

    def put_history(self, subscription: Subscription, topic: str, batch: Batch, now: float) -> None:
        """Its place moves back to the batch, so that a crash or a change of owner does not lose it."""
        enrollee, owned = self._attached[subscription][0], self._state.owned.get(topic)
        if owned and owned.is_open and owned.log.head.log == batch.log:
            if enrollee.key not in owned.log.places:
                self._place(owned, [enrollee])
            reader = owned.readers[enrollee.key]
            if batch.offset >= reader.start:
                return  # it is read from the log
            reader.note_history(batch)
            if batch.offset < owned.log.places[enrollee.key]:
                self._move(owned, CommittedOffset(enrollee.key, batch.offset))
        subscription.put_from_log(topic, batch, now, is_history=True)

    def ensure_offsets(self, subscription: Subscription, has_stood: bool) -> None:
        """A subscription that only names topics is known by its places, so it gets them at once."""
        enrollee, _ = self._attached.get(subscription, (None, None))
        if enrollee and not enrollee.is_stored:
            for owned in self._open_among(enrollee.patterns):
                if enrollee.key not in owned.log.places:
                    if has_stood:
                        subscription.report_gap(owned.log.topic, GapNotice(GapReason.SUBSCRIPTION_EXPIRED))
                    self._place(owned, [enrollee])

    def detach(self, subscription: Subscription, now: float) -> None:
        if subscription not in self._attached:
            return
        enrollee, scheduler = self._attached.pop(subscription)
        for topic, reader in scheduler.readers.items():
            owned = self._state.owned[topic]
            known = owned.log.places[enrollee.key]
            if enrollee.terms.durable and owned.is_open and reader.place(known) > known:
                self._move(
                    owned, CommittedOffset(enrollee.key, reader.place(known))
                )  # past what its filter left out
            del owned.readers[enrollee.key]
            reader.close(now)
        enrollee.subscription, enrollee.used_at = None, now
        if not enrollee.terms.durable:
            self._strike_off(enrollee)
        else:
            self.enrolments.save(enrollee)
            if reason := subscription.untold_gap:
                self.enrolments.tell_gap(enrollee, reason)

    def commit(self, request: Consumed) -> None:
        key = durable_key(request.durable)
        for topic, log_id, offset in request.marks:
            owned = self._state.owned.get(topic)
            if (
                owned
                and owned.log.head.log == log_id
                and owned.log.places.get(key, offset) < offset <= owned.log.end
            ):
                self._move(owned, CommittedOffset(key, offset))
                if key in owned.readers:
                    owned.readers[key].skip_to(offset)

    def delete(self, durable: str) -> Answer:
        if not self._is_persistent:
            return Code.UNSUPPORTED, NO_STORE
        enrollee = self.enrolments.by_key.get(durable_key(durable))
        if enrollee is None:
            return Code.NOT_SUBSCRIBED, ""
        if enrollee.subscription:
            return Code.INVALID, f"the client {enrollee.client!r} is using it; stop or evict that first"
        self._strike_off(enrollee)
        return DONE

    def listing(self, now: float) -> LazyList:
        """Return a row for each durable subscription."""
        return LazyList(self._rows(now))

    def _rows(self, now: float) -> Iterator[dict[str, Any] | None]:
        for each in list(self.enrolments.by_key.values()):
            if not each.terms.durable or each.has_expired:
                yield None
                continue
            unread = 0
            for topic in self._state.logs.topics_with_place(each.key):
                if topic in self._state.owned:
                    log = self._state.logs.by_topic.peek(topic)
                    unread += log.end - max(log.places.get(each.key, log.end), log.head.start)
                yield None
            idle = max(0.0, now - each.used_at) + self._downtime.get(each.key, 0.0)
            yield {
                "name": each.terms.durable,
                "patterns": list(each.patterns),
                "filter": each.terms.where or None,
                "client": each.client if each.subscription else None,
                "key": each.terms.owner or None,
                "unread": unread,
                "idle_s": 0 if each.subscription else round(idle, 1),
                "expiry_s": each.terms.expiry_s or self._state.context.settings.durable_expiry or None,
            }

    def to_pass_on(self, now: float) -> list[SubscriptionRecord]:
        """Return the stored subscriptions, for a member of the ring that does not know them.

        That member counts all their idle time. So downtime, which a wrong clock may have made up, is cut to
        a small share of the expiry.
        """

        def with_downtime(terms: SubscriptionRecord) -> SubscriptionRecord:
            expiry = terms.expiry_s or self._state.context.settings.durable_expiry or NEVER
            downtime = min(self._downtime.get(terms.key, 0.0), expiry * DOWNTIME_SHARE, MAX_PASSED_DOWNTIME)
            return terms._replace(idle_s=terms.idle_s + int(downtime)) if terms.durable else terms

        return list(map(with_downtime, self.enrolments.to_pass_on(now)))

    def replace_stored(
        self,
        enrolments: Iterable[SubscriptionRecord],
        unsubscribe: Callable[[Subscription, float], None],
        now: float,
    ) -> None:
        """With those of a ring that this broker joins. A client that is here and not among them has left."""
        wanted = {terms.key: terms for terms in enrolments}
        for enrollee in [each for each in self.enrolments.by_key.values() if each.is_stored]:
            if enrollee.subscription and enrollee.key not in wanted:
                unsubscribe(enrollee.subscription, now)
            if enrollee.key not in wanted and enrollee.key in self.enrolments.by_key:
                self.enrolments.remove(enrollee)
        for key, terms in wanted.items():
            if key not in self.enrolments.by_key:
                self.enrolments.add(terms, now - terms.idle_s)

    def note_loss(self, is_affected: Callable[[str], bool], reason: int, now: float) -> None:
        """Keep a gap for the subscriptions without a record that return from before now."""
        self._loss = _Loss(now, is_affected, reason)

    def suspect_loss(self, is_affected: Callable[[str], bool], reason: int, now: float) -> None:
        self.note_loss(is_affected, reason, now)
        for enrollee in self.enrolments.by_key.values():
            if any(spans_owners(pattern) or is_affected(pattern) for pattern in enrollee.patterns):
                self.enrolments.tell_gap(enrollee, reason)

    def report_gap_to_absent(
        self, topic: str | None, reason: int, made_before: float = NEVER, made_after: float = -NEVER
    ) -> None:
        """Keep a gap for the subscriptions without a client that were made between those times."""
        for enrollee in self.enrolments.durable if topic is None else self.enrolments.including(topic):
            if not enrollee.subscription and made_after <= enrollee.since <= made_before:
                self.enrolments.tell_gap(enrollee, reason)

    def report_gap_to_watchers(self, prefix: str, is_ours_to_warn: Callable[[str], bool]) -> None:
        """Give a gap to the subscriptions of those clients that have a pattern with this prefix."""
        for enrollee in self.enrolments.by_key.values():
            if any(each.startswith(prefix) for each in enrollee.patterns) and is_ours_to_warn(
                enrollee.client
            ):
                self.enrolments.tell_gap(enrollee, GapReason.CUT_OFF)

    def give_places(self, owned: OwnedLog, batch: Batch) -> None:
        """Give a place at the log's end to each subscription that wants the batch and has none yet."""
        places, wanting = owned.log.places, dict[RegisteredSubscription, None]()
        if owned.enrolments_version != self.enrolments.version:
            owned.enrolments_version = self.enrolments.version
            groups = self.enrolments.groups_for(owned.log.topic)
            owned.filter_groups = tuple(group for group in groups if group.has_filters)
            wanting = {each: None for group in groups for each in group.unfiltered}
        for group in owned.filter_groups:
            if any(each.key not in places for each in group.with_filters()):
                for attributes in OpenedBatch(batch).attributes:
                    wanting.update(dict.fromkeys(group.filtered(attributes)))
        if new := [each for each in wanting if each.key not in places]:
            self._place(owned, new)

    def release_caught_up(
        self, owned: OwnedLog, moved: list[CommittedOffset], of_all: bool, now: float
    ) -> list[int]:
        """Close the readers of filtered subscriptions that have had the whole log, and return their keys.

        With `of_all`, do so for every stored subscription. The next batch gives it a new place.
        """
        log, by_key = owned.log, self.enrolments.by_key
        keys = [
            key
            for key, offset in (log.places | dict(moved)).items()
            if offset == log.end
            and key in by_key
            and (by_key[key].is_stored if of_all else by_key[key].place_filter)
        ]
        if keys and of_all:
            owned.enrolments_version = -1
        self._close_readers(owned, keys, now)
        return keys

    def on_opened(self, owned: OwnedLog) -> None:
        for key in owned.log.places if owned.is_open else ():
            enrollee = self.enrolments.by_key.get(key)
            if enrollee and enrollee.subscription and enrollee.includes(owned.log.topic):
                self._add_reader(owned, enrollee)

    def on_closed(self, owned: OwnedLog, now: float) -> None:
        for reader in owned.readers.values():
            del reader.scheduler.readers[owned.log.topic]
            reader.close(now)

    def on_kept(self, owned: OwnedLog, batch: Batch | None, now: float) -> None:
        for key, reader in owned.readers.items():
            if key & DURABLE_BIT:
                reader.on_kept(owned.kept_end, batch, now)

    def read(self) -> None:
        for scheduler in self._awake:
            scheduler.read()
        self._awake.clear()

    def review(self, now: float) -> None:
        for enrollee in self.enrolments.overdue(self._started_at, now):
            self._strike_off(enrollee)
            if enrollee.terms.durable and not enrollee.has_expired:
                self.enrolments.add(enrollee.terms._replace(gap=GapReason.SUBSCRIPTION_EXPIRED), now)

    def sweep(self, owned: OwnedLog, now: float) -> None:
        """Drops the places that nobody will come back to, and those that only keep a dropped topic's log."""
        log, by_key = owned.log, self.enrolments.by_key

        def is_useless(key: int) -> bool:
            is_stored = key in by_key and by_key[key].is_stored
            return self._is_abandoned(key, now) or (
                is_stored and not log.head.exists and log.places[key] == log.end
            )

        if useless := list(filter(is_useless, log.places)):
            self._close_readers(owned, useless, now)
            self._drop_places(owned, useless)

    def topics_with_abandoned_places(self, now: float) -> Iterator[str | None]:
        """Yield the topics in which `sweep` has such places to drop, and None where the caller may pause."""
        logs = self._state.logs
        for key in select(logs.keys_with_places(), lambda key: self._is_abandoned(key, now)):
            yield from [None] if key is None else logs.topics_with_place(key)

    def _is_abandoned(self, key: int, now: float) -> bool:
        if enrollee := self.enrolments.by_key.get(key):
            return enrollee.has_expired
        if key & DURABLE_BIT:
            return not self._may_be_forgotten(now)
        return now >= self._state.owned.opened_at + self._state.context.settings.grace

    def _may_be_forgotten(self, now: float) -> bool:
        """Return whether a durable subscription that is not known may be one whose record was damaged."""
        return now < self.lost_at + REMEMBER_EXPIRED

    def _close_readers(self, owned: OwnedLog, keys: list[int], now: float) -> None:
        for reader in [owned.readers.pop(key) for key in keys if key in owned.readers]:
            del reader.scheduler.readers[owned.log.topic]
            reader.close(now)

    def _open_among(self, topics: Iterable[str]) -> list[OwnedLog]:
        return [owned for owned in map(self._state.owned.get, topics) if owned and owned.is_open]

    def _placed_in(self, enrollee: RegisteredSubscription) -> list[OwnedLog]:
        return self._open_among(filter(enrollee.includes, self._state.logs.topics_with_place(enrollee.key)))

    def _move(self, owned: OwnedLog, place: CommittedOffset) -> None:
        self._state.commits.amend(owned.log.topic, owned.log.head, [place])
        self._state.touched[owned.log.topic] = None

    def _place(self, owned: OwnedLog, enrollees: list[RegisteredSubscription]) -> None:
        log = owned.log
        self._state.commits.amend(
            log.topic, log.head, [CommittedOffset(each.key, log.end) for each in enrollees]
        )
        for enrollee in enrollees:
            self._add_reader(owned, enrollee)

    def _add_reader(self, owned: OwnedLog, enrollee: RegisteredSubscription) -> None:
        if enrollee.subscription is None or enrollee.key in owned.readers:
            return
        scheduler, log = self._attached[enrollee.subscription][1], owned.log
        end = owned.kept_end if enrollee.terms.durable else log.end
        owned.readers[enrollee.key] = scheduler.readers[log.topic] = CatchUpReader(
            scheduler, log, log.places[enrollee.key], end
        )
        self._state.touched[log.topic] = None

    def _drop_places(self, owned: OwnedLog, keys: list[int]) -> None:
        owned.enrolments_version = -1
        self._state.commits.amend(owned.log.topic, owned.log.head, departed=keys)
        self._state.touched[owned.log.topic] = None

    def _strike_off(self, enrollee: RegisteredSubscription) -> None:
        self.enrolments.remove(enrollee)
        work = self._drop_all_places(enrollee.key)
        if sum(islice(work, DROPPED_AT_ONCE)) == DROPPED_AT_ONCE * DROP_WORK:
            self._state.context.jobs.run((self, enrollee.key), work)

    def _drop_all_places(self, key: int) -> Work[None]:
        for topic in self._state.logs.topics_with_place(key):
            owned = self._state.owned.get(topic)
            if owned and owned.is_open and key in owned.log.places:
                self._drop_places(owned, [key])
            yield DROP_WORK
