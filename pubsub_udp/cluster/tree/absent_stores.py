"""Waits for the brokers with stores that are out of reach, since they keep what this broker has missed.

Such a broker accounts for its messages itself when it returns, so subscribers here get no gap meanwhile.
They get one if it will not: it is given up, its name returns with another store, or it stays away for
longer than messages are retained.
"""

from typing import Final, NamedTuple

from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.cluster.tree.identities import Identities, key_of
from pubsub_udp.cluster.tree.local_delivery import EVERY_TOPIC, LocalDelivery
from pubsub_udp.cluster.tree.topology import Tree

MAX_ABSENT_STORES: Final = 1000


class _Absence(NamedTuple):
    name: str
    left_at: float


class AbsentStores:
    def __init__(self, settings: BrokerSettings, identities: Identities, local: LocalDelivery) -> None:
        self._settings = settings
        self._identities = identities
        self._local = local
        self._absent: dict[int, _Absence] = {}  # by key
        self._in_reach: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._absent)

    @property
    def names(self) -> list[str]:
        return [each.name for each in self._absent.values()]

    def accounts_for(self, broker: int) -> bool:
        """Return whether an incarnation has a store that has met this broker, and is not given up."""
        if broker not in self._identities.origins:
            return False
        key = key_of(self._identities.by_broker[broker])
        return key in self._absent or key in self._in_reach

    def add(self, key: int, name: str, left_at: float) -> None:
        self._absent[key] = _Absence(name, left_at)
        if len(self._absent) > MAX_ABSENT_STORES:
            self._give_up([next(iter(self._absent))])

    def on_epoch(self, before: Tree, tree: Tree, now: float) -> None:
        identities = self._identities.by_broker
        for broker, links in before.brokers.items():
            if broker not in tree.brokers and broker in self._identities.origins:
                self.add(key_of(identities[broker]), links.name, now)
        self._in_reach = {key_of(identities[broker]) for broker in tree.brokers.keys() & identities.keys()}
        if self._absent:
            self._absent = {key: each for key, each in self._absent.items() if key not in self._in_reach}
            names = {links.name for links in tree.brokers.values()}
            self._give_up([key for key, each in self._absent.items() if each.name in names])

    def give_up(self, name: str) -> bool:
        """Wait no longer for the broker of that name, and return whether there was one."""
        return self._give_up([key for key, each in self._absent.items() if each.name == name])

    def review(self, now: float) -> None:
        horizon = now - self._settings.retention_age
        self._give_up([key for key, each in self._absent.items() if each.left_at < horizon])
        self._local.age_cursors(now, is_paused=bool(self._absent))

    def _give_up(self, keys: list[int]) -> bool:
        for key in keys:
            del self._absent[key]
        if keys:
            self._local.report_unknown_gap(EVERY_TOPIC)
        return bool(keys)
