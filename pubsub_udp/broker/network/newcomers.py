"""Finds what this broker's publishers sent while a broker that has started afresh was not yet linked.

Clients can be back at a restarted broker before its links are. Nobody has kept anything for a broker that it
never knew, so this comes from the replay buffer.
"""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.network.absences import MAX_ABSENT, MAX_NAMED_GAPS
from pubsub_udp.broker.network.arrivals import EVERY_TOPIC
from pubsub_udp.broker.network.lately import KEEPALIVES_UNNOTICED
from pubsub_udp.broker.wish import Wish
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.routing.topology import Tree


class Recent(NamedTuple):
    brokers: list[int]
    batches: list[tuple[str, Batch]]
    incomplete: list[str]  # topics that had more, before `kept_since`
    kept_since: float


class Newcomers:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._first_linked_at: float | None = None
        self._left_at: dict[str, float] = {}  # by name

    def on_epoch(self, before: Tree, tree: Tree, awaited: Container[int], now: float) -> Recent | None:
        """Nothing for a broker that merely joins an old network: live messages would wait behind it."""
        self._note_departures(before, tree, now)
        come = {each: state.name for each, state in tree.brokers.items() if each not in before.brokers}
        left_at = {each: self._left_at.pop(name) for each, name in come.items() if name in self._left_at}
        strangers = [each for each in come if each not in awaited]
        if not strangers:
            return None
        settings = self._exchange.settings
        if is_first := self._first_linked_at is None:
            self._first_linked_at = now
        if now - (self._first_linked_at or 0.0) <= settings.replay_time:
            return self._look_back(strangers, 2 * settings.replay_time, is_first, now)
        if times := [left_at[each] for each in strangers if each in left_at]:
            span = now - min(times) + KEEPALIVES_UNNOTICED * settings.peer_keepalive
            return self._look_back(strangers, span, False, now)
        return None

    def _note_departures(self, before: Tree, tree: Tree, now: float) -> None:
        self._left_at |= {
            state.name: now for each, state in before.brokers.items() if each not in tree.brokers
        }
        while len(self._left_at) > MAX_ABSENT:
            del self._left_at[next(iter(self._left_at))]

    def _look_back(self, brokers: list[int], span: float, wants_all: bool, now: float) -> Recent | None:
        exchange = self._exchange
        steps = exchange.recall(Wish("", ["#"], EVERYTHING), 0, max(1, int(span * 1e6)), (), now)
        batches = [found for _, found in steps if found]
        incomplete = self._incomplete(batches) if wants_all else []
        kept_since = min((batch.arrived for _, batch in batches), default=now - exchange.settings.replay_time)
        return Recent(brokers, batches, incomplete, kept_since) if batches or incomplete else None

    def _incomplete(self, batches: list[tuple[str, Batch]]) -> list[str]:
        kept: Counter[str] = Counter()
        for topic, batch in batches:
            kept[topic] += batch.head.messages
        topics = self._exchange.topics.values()
        names = [each.name for each in topics if each.published > kept[each.name] and each.name[:1] != "$"]
        return names if len(names) <= MAX_NAMED_GAPS else [EVERY_TOPIC]
