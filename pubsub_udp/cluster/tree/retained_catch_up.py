"""Brings retained messages to the subscriptions that asked for them while some broker was out of reach.

When such a broker comes into reach, the network is asked again, once for each set of patterns. A subscription
then gets the values that this broker did not have. What was published after it began comes as live messages.
"""

from collections.abc import Callable
from functools import partial
from typing import Final
from weakref import WeakKeyDictionary

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.log.history import Search
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.matching.filters import EVERYTHING

AGE_ERROR: Final = 1.0  # Ages are estimates, and a value that comes twice is better than one that is missed.

OnNewest = Callable[[dict[str, Batch], float], None]  # It gets each topic's newest message or tombstone.


class RetainedCatchUp:
    def __init__(
        self, router: Router, core: BrokerCore, ask: Callable[[Selector, OnNewest, float], None]
    ) -> None:
        self._router = router
        self._core = core
        self._ask = ask
        self._asked: WeakKeyDictionary[Subscription, frozenset[str]] = WeakKeyDictionary()  # brokers' names
        self._in_reach = frozenset([core.context.settings.name])

    def note_asked(self, subscription: Subscription) -> None:
        """Note that the subscription has the retained messages of the brokers that are in reach now."""
        before, in_reach = self._asked.get(subscription), self._in_reach
        self._asked[subscription] = before | in_reach if before and not before <= in_reach else in_reach

    def on_epoch(self, now: float) -> None:
        before = self._in_reach
        self._in_reach = frozenset(each.name for each in self._router.tree.brokers.values())
        if self._asked and not self._in_reach <= before:
            self._catch_up(now)

    def _catch_up(self, now: float) -> None:
        by_patterns: dict[tuple[str, ...], list[Subscription]] = {}
        for subscription, asked in self._asked.items():
            if subscription.is_open and not self._in_reach <= asked:
                by_patterns.setdefault(tuple(subscription.patterns), []).append(subscription)
        for patterns, subscriptions in by_patterns.items():
            selector = Selector(subscriptions[0].client, patterns, EVERYTHING)
            known = self._core.log.retained.search(selector, now, for_peer=False)
            self._router.when_settled(
                partial(self._ask, selector, partial(self._on_newest, subscriptions, known))
            )

    def _on_newest(
        self, subscriptions: list[Subscription], search: Search, newest: dict[str, Batch], now: float
    ) -> None:
        known = dict(found for _, found in search if found)
        news = [
            (topic, copy)
            for topic, copy in newest.items()
            if (copy.is_newer_than(known[topic]) if topic in known else not OpenedBatch(copy).is_tombstone)
        ]
        for each in subscriptions:
            if each.is_open and not self._in_reach <= self._asked[each]:
                self.note_asked(each)
                missed = [(1, found) for found in news if found[1].born <= each.since + AGE_ERROR]
                if missed:
                    each.when_live(partial(self._send, each, iter(missed)), now)

    def _send(self, subscription: Subscription, copies: Search, now: float) -> None:
        self._core.subscriptions.send_retained(subscription, copies)
