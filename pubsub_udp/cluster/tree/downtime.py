"""Decides whether a restart gives this broker's durable subscriptions a gap.

A peer with a store keeps what it confirms while this broker is down, or else sends a gap itself. Any other
peer does neither. So the store records whether there is such a peer, and then the next start reports a gap.
It records the same while a gap or fetched history has not reached its subscriber, as a crash would lose it.
Where the start reports none, the gap comes later, if such a peer turns out to have run meanwhile.
"""

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.log.storage import HAS_HAD_PEERS, MAY_MISS, MISSES_NOTHING
from pubsub_udp.cluster.tree.local_delivery import AGE_MARGIN, EVERY_TOPIC, LocalDelivery
from pubsub_udp.transport.node import NEVER


class Downtime:
    def __init__(self, core: BrokerCore, local: LocalDelivery, now: float) -> None:
        self._core = core
        self._local = local
        self._fact = core.log.facts.get(HAS_HAD_PEERS)
        self.may_need_gap = core.log.has_store and self._fact != MAY_MISS
        # A lone broker's store also brings back plain subscriptions. Otherwise their clients report a gap.
        self._made_before = now - AGE_MARGIN if self._fact is None else -NEVER
        local.on_queued_gap = self.expect_loss

    def on_link_up(self) -> None:
        self._store(MISSES_NOTHING if self._fact is None else self._fact)

    def expect_loss(self) -> None:
        self._store(MAY_MISS)

    def report(self) -> None:
        """Tell the subscriptions from before this run that they may have missed something."""
        if self.may_need_gap:
            self.may_need_gap = False
            self._local.report_unknown_gap(EVERY_TOPIC, made_before=self._made_before)

    def on_all_peers_keep(self) -> None:
        """Take note that every peer that may still publish has a store."""
        if self._fact == MAY_MISS and self._core.log.has_store:
            durable = (each for each in self._core.subscriptions if each.is_durable)
            if not any(each.undelivered_gap_reason for each in durable):
                self._store(MISSES_NOTHING)

    def _store(self, fact: bytes) -> None:
        if fact != self._fact:
            self._fact = fact
            self._core.log.set_fact(HAS_HAD_PEERS, fact)
