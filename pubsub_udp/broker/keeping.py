"""Sets up a broker's journal: on a store, in memory for a ring without one, or not at all."""

from random import Random
from typing import Final

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.log.memory_storage import MemoryStorage
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.log.storage import LOST_FACTS, LOST_WRITES
from pubsub_udp.cluster.ring.saved_state import VIEW, recall_saved
from pubsub_udp.errors import StoreError
from pubsub_udp.node.environment import Environment
from pubsub_udp.transport.node import NEVER, Log
from pubsub_udp.wire.control import GapReason
from pubsub_udp.wire.copies import Amendment

HAS_HAD_PEERS: Final = "has had peers"
# Set for the grace period after a loss, so that another restart does not hide it from absent clients.
RECENT_LOSS: Final = "recent loss"


class Persistence:
    def __init__(self, exchange: Exchange, site: Environment, random: Random, log: Log) -> None:
        self._is_ring = exchange.settings.routing == "ring"
        self._random = random
        self._grace = exchange.settings.grace
        self._loss_is_old_at = NEVER
        self._memory = MemoryStorage() if self._is_ring and site.store is None else None
        contents = self._memory.load() if self._memory else site.store
        self.facts = contents.tables.facts if contents else {}
        self.journal = (
            MessageLog(exchange, contents, site.store is not None, random, log) if contents else None
        )
        if self.journal is None:
            return
        for each in self.journal.logs.load() if self._is_ring else ():
            self.journal.logs.by_topic.pack(each.topic)
        if VIEW in self.facts and not self._is_ring:
            raise StoreError(
                "the store is a ring member's; start the broker with --routing ring, or on another folder"
            )
        if self._is_ring and self.facts.get(LOST_FACTS):
            raise StoreError(
                "the store's record of its ring is damaged; start the broker on an empty folder,"
                " and the other members give it new copies"
            )
        if self._is_ring and site.peers and VIEW not in self.facts and self.journal.logs.by_topic:
            raise StoreError(
                "the store has topics from outside a ring; start it as the first member, without --peer,"
                " or join on an empty folder"
            )
        view = recall_saved(self.facts).view
        if self._is_ring and (site.peers or (view and len(view.members) > 1)):
            self.journal.subscribers.lost_at = -NEVER  # the other members know the subscriptions
        # What other brokers of a network confirm while this one is down is in no log of ours.
        self.journal.tracks_all = self._is_ring or not (site.peers or HAS_HAD_PEERS in self.facts)

    @property
    def tells_gaps(self) -> bool:
        return self.journal is not None and self.journal.tracks_all

    @property
    def is_drained(self) -> bool:
        journal = self.journal
        return journal is None or self._is_ring or journal.commits.is_idle or journal.disk.problem is not None

    def start(self, now: float) -> None:
        if journal := self.journal:
            journal.subscribers.start(now)
            if HAS_HAD_PEERS in self.facts and not self._is_ring:
                journal.subscribers.tell_absent(None, GapReason.CUT_OFF)
            if self.facts.get(LOST_WRITES) or self.facts.get(RECENT_LOSS):
                journal.subscribers.note_loss(lambda _: True, GapReason.STORE_DAMAGED, now)
                journal.disk.changes.facts[RECENT_LOSS], self._loss_is_old_at = b"1", now + self._grace
            if self.facts.get(LOST_WRITES):
                self._admit_lost_writes(journal, now)
            elif not self._is_ring:
                journal.opener.open_stored(journal.logs.load(), now)

    def _admit_lost_writes(self, journal: MessageLog, now: float) -> None:
        """Give every subscription a gap, since nobody knows what the store has lost."""
        journal.subscribers.suspect_loss(lambda _: True, GapReason.STORE_DAMAGED, now)
        journal.disk.changes.facts[LOST_WRITES] = b""
        view = recall_saved(self.facts).view
        logs = list(journal.logs.by_topic.values() if self._is_ring else journal.logs.load())
        for log in logs:
            # Offsets will be used again, so a client's marks from before must not count. In a ring that
            # is settled by comparing the copies, where a record that had to be made anew loses.
            if not self._is_ring or not log.eras:
                head = log.head._replace(log=self._random.getrandbits(64) or 1)
                journal.logs.amend(Amendment(view.epoch if view else 0, log.version, log.topic, head))
        if not self._is_ring:
            journal.opener.open_stored(logs, now)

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
                journal.disk.finish_job(self._memory.run(journal.disk.take_job(now)), now)
                journal.advance(now)

    def review(self, now: float) -> None:
        if self.journal:
            self.journal.review(now)
            if now >= self._loss_is_old_at:
                self.journal.disk.changes.facts[RECENT_LOSS], self._loss_is_old_at = b"", NEVER
