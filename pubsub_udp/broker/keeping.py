"""Sets up a broker's journal: on a store, in memory for a ring without one, or not at all."""

from random import Random
from typing import Final

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.journal.core import Journal
from pubsub_udp.broker.journal.memory import MemoryShelf
from pubsub_udp.broker.ring.memory import VIEW
from pubsub_udp.broker.site import Site
from pubsub_udp.errors import StoreError
from pubsub_udp.transport.node import Log
from pubsub_udp.wire.control import GapReason

HAS_HAD_PEERS: Final = "has had peers"


class Keeping:
    def __init__(self, exchange: Exchange, site: Site, random: Random, log: Log) -> None:
        self._is_ring = exchange.settings.routing == "ring"
        self._memory = MemoryShelf() if self._is_ring and site.store is None else None
        contents = self._memory.load() if self._memory else site.store
        self.facts = contents.tables.facts if contents else {}
        self.journal = Journal(exchange, contents, site.store is not None, random, log) if contents else None
        if self.journal is None:
            return
        if VIEW in self.facts and not self._is_ring:
            raise StoreError(
                "the store is a ring member's; start the broker with --routing ring, or on another folder"
            )
        if self._is_ring and site.peers and VIEW not in self.facts and self.journal.logs.by_topic:
            raise StoreError(
                "the store has topics from outside a ring; start it as the first member, without --peer,"
                " or join on an empty folder"
            )
        # What other brokers of a network confirm while this one is down is in no log of ours.
        self.journal.tracks_all = self._is_ring or not (site.peers or HAS_HAD_PEERS in self.facts)

    @property
    def tells_gaps(self) -> bool:
        return self.journal is not None and self.journal.tracks_all

    @property
    def is_drained(self) -> bool:
        journal = self.journal
        return journal is None or self._is_ring or journal.ledger.is_idle or journal.disk.problem is not None

    def start(self, now: float) -> None:
        if journal := self.journal:
            journal.subscribers.start(now)
            if HAS_HAD_PEERS in self.facts and not self._is_ring:
                journal.subscribers.tell_absent(None, GapReason.CUT_OFF)
            for topic in () if self._is_ring else list(journal.logs.by_topic):
                journal.open(topic, now)

    def has_work(self, now: float) -> bool:
        journal = self.journal
        return journal is not None and (
            journal.has_work or (self._memory is not None and journal.disk.has_job(now))
        )

    def advance(self, has_peers: bool, now: float) -> None:
        if journal := self.journal:
            if has_peers and not self._is_ring and HAS_HAD_PEERS not in self.facts:
                self.facts[HAS_HAD_PEERS] = journal.disk.changes.facts[HAS_HAD_PEERS] = b""
            journal.advance(now)
            if self._memory and journal.disk.has_job(now):
                journal.disk.finish_job(self._memory.run(journal.disk.take_job()), now)
                journal.advance(now)

    def review(self, now: float) -> None:
        if self.journal:
            self.journal.review(now)
