"""Gathers a new subscription's history, replay or retained messages from the whole network.

Each broker keeps what its own publishers sent, so a query is flooded over the tree and the answers come back
along it. The subscription's live messages wait meanwhile. If the tree changes, the query starts again.

Of the retained messages that the brokers have for a topic, the newest wins. The subscription's filter is
applied only to that one, or an older message that matches would take its place.
"""

import heapq
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.log.batch_queue import QueuedBatch
from pubsub_udp.broker.log.history import look_up
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Then
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.local_delivery import UNKNOWN_GAP
from pubsub_udp.cluster.tree.models.model import filter_of
from pubsub_udp.cluster.tree.neighbour import Neighbour, Neighbours, record_of
from pubsub_udp.cluster.tree.retained_catch_up import OnNewest, RetainedCatchUp
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import Subscribe
from pubsub_udp.wire.peering import Answer, Query


class _Refresh(NamedTuple):
    """This asks for retained messages on behalf of subscriptions that are already live."""

    selector: Selector
    then: OnNewest


_Asker = Neighbour | Subscription | _Refresh


class _Search:
    """This is one query at one broker. It ends when this broker and all beyond it have answered."""

    def __init__(self, query: Query, asker: _Asker, awaited: Iterable[Ingress]) -> None:
        self.query = query
        self.asker = asker
        self.awaited = set(awaited)
        self.complete = True
        self.found: dict[str, list[Batch]] = {}  # It is filled only at the subscription's broker.
        self.found_bytes = 0
        self.newest: dict[str, Batch] = {}  # It takes the place of `found` for retained messages.


class _PendingQuery:
    def __init__(self, request: Subscribe, asked_at: float, is_new: bool) -> None:
        self.request = request
        self.is_new = is_new  # The subscription has had no message yet.
        self.asked_at = asked_at
        self.callbacks: list[Then] = []


class HistoryQueries:
    def __init__(self, router: Router, core: BrokerCore, neighbours: Neighbours) -> None:
        self._router = router
        self._core = core
        self._neighbours = neighbours
        self._pending: dict[Subscription, _PendingQuery] = {}
        self._searches: dict[int, _Search] = {}
        self.retained_catch_up = RetainedCatchUp(router, core, self._refresh)

    def start(self, subscription: Subscription, request: Subscribe, now: float) -> None:
        """Ask once the subscription's route stands, so that live messages take up where the answers end."""
        subscription.await_history()
        self._pending[subscription] = _PendingQuery(request, now, is_new=subscription.since == now)
        self._router.when_settled(partial(self._ask, subscription))

    def postpone(self, subscription: Subscription, then: Then) -> bool:
        """Put `then` off until the answers are in, or newer messages could push older ones out of them."""
        if pending := self._pending.get(subscription):
            pending.callbacks.append(then)
        return pending is not None

    def on_epoch(self, now: float) -> None:
        self._core.log.retained.keeps_tombstones |= bool(self._neighbours.by_link)
        searches, self._searches = self._searches, {}
        for search in searches.values():
            self._core.context.jobs.cancel(search)
            if isinstance(search.asker, Subscription):
                self._router.when_settled(partial(self._ask, search.asker))
            elif isinstance(search.asker, _Refresh):
                self._router.when_settled(partial(self._refresh, *search.asker))
        self.retained_catch_up.on_epoch(now)

    def on_query(self, query: Query, neighbour: Neighbour, now: float) -> None:
        if query.epoch == self._router.tree.epoch and query.query not in self._searches:
            self._search(
                query, Selector(query.client, query.patterns, filter_of(query.where)), neighbour, now
            )

    def on_answer(self, answer: Answer, hop: Hop, born: float, now: float) -> None:
        if (search := self._searches.get(answer.query)) is None:
            return
        search.complete &= answer.complete
        if answer.batch:
            self._on_found(
                search, answer.topic, Batch(decode_batch_head(answer.batch), answer.batch, born, now), now
            )
        else:
            self._on_done(search, hop, now)

    def _ask(self, subscription: Subscription, now: float) -> None:
        request, asked_at = self._pending[subscription].request, self._pending[subscription].asked_at
        query = Query(
            self._core.context.random.getrandbits(64),
            self._router.tree.epoch,
            subscription.client,
            request.patterns,
            request.where,
            request.history,
            request.standing_us and min(request.standing_us + int((now - asked_at) * 1e6), (1 << 64) - 1),
            request.cursors,
            1 if request.retained and not request.standing_us else None,
        )
        self._search(query, subscription.selector, subscription, now)

    def _refresh(self, selector: Selector, then: OnNewest, now: float) -> None:
        number, epoch = self._core.context.random.getrandbits(64), self._router.tree.epoch
        query = Query(number, epoch, selector.client, tuple(selector.patterns), "", 0, 0, (), 1)
        self._search(query, selector, _Refresh(selector, then), now)

    def _search(self, query: Query, selector: Selector, asker: _Asker, now: float) -> None:
        came_from = asker.hop if isinstance(asker, Neighbour) else None
        hops = [hop for hop in self._router.tree_hops.values() if hop is not came_from]
        search = self._searches[query.query] = _Search(query, asker, [None, *hops])
        for hop in hops:
            self._neighbours.at(hop).send(query)
        log = self._core.log
        if query.retained:
            search.complete = not log.retained.unread
            steps = log.retained.search(selector, now, for_peer=True)
        else:
            steps = log.search(selector, query.history, query.standing_us, query.cursors, now)
        log.run_search(search, steps, partial(self._on_found, search), partial(self._on_done, search, None))

    def _on_found(self, search: _Search, topic: str, batch: Batch, now: float) -> None:
        asker, settings = search.asker, self._core.context.settings
        limit = settings.total_retained_bytes if search.query.retained else settings.total_history_bytes
        if (asker.answers.undelivered_cost if isinstance(asker, Neighbour) else search.found_bytes) > limit:
            search.complete = False
        elif isinstance(asker, Neighbour):
            asker.answers.put(record_of(Answer(search.query.query, True, topic, batch.body), batch.born))
        elif search.query.retained:
            self._on_retained(search, topic, batch)
        else:
            search.found.setdefault(topic, []).append(batch.in_log(0, 0))  # No offset is moved back for it.
            search.found_bytes += batch.weight

    def _on_retained(self, search: _Search, topic: str, copy: Batch) -> None:
        """Keep the newest for the subscription, and in this broker's table for a time when it is cut off."""
        known = search.newest.get(topic)
        if topic.startswith("$") or (known and not copy.is_newer_than(known)):
            return
        search.newest[topic] = copy
        search.found_bytes += copy.weight - (known.weight if known else 0)
        if topic in self._core.topics.by_name:
            self._core.log.retained.merge(topic, copy)

    def _on_done(self, search: _Search, via: Ingress, now: float) -> None:
        search.awaited.discard(via)
        if search.awaited:
            return
        del self._searches[search.query.query]
        if isinstance(search.asker, Neighbour):
            search.asker.answers.put(record_of(Answer(search.query.query, search.complete), now))
            return
        if isinstance(search.asker, _Refresh):
            search.asker.then(search.newest, now)
            return
        subscription = search.asker
        if subscription.is_open:
            self._hand_over(search, subscription)
        for then in self._pending.pop(subscription).callbacks:
            then(now)

    def _hand_over(self, search: _Search, subscription: Subscription) -> None:
        if not search.complete:
            subscription.report_gap(next(iter(subscription.patterns)), UNKNOWN_GAP)
        if search.query.retained:
            self.retained_catch_up.note_asked(subscription)
            copies = (
                (1, None if OpenedBatch(each[1]).is_tombstone else each) for each in search.newest.items()
            )
            self._core.subscriptions.send_retained(subscription, copies, self._pending[subscription].is_new)
            return
        query, kept = search.query, []
        for topic, batches in search.found.items():
            depth = self._core.topics.get(topic).history or query.history
            kept.append((topic, list(map(QueuedBatch.of, _in_order(batches))), depth))
        steps = (
            ((1, (topic, batch.decode())) for topic, batches, _ in kept for batch in batches)
            if query.standing_us
            else look_up(kept, EVERYTHING, query.history)
        )
        self._core.subscriptions.send_past(subscription, steps)


def _in_order(batches: list[Batch]) -> list[Batch]:
    """Sort by age, but each stream by index, and drop the copies that a moving publisher has left."""
    streams: dict[int, dict[int, Batch]] = {}
    for batch in sorted(batches, key=lambda each: each.head.first):
        streams.setdefault(batch.head.stream, {})[batch.head.last] = batch
    return list(heapq.merge(*(each.values() for each in streams.values()), key=lambda each: each.born))
