"""With a store, keeps what this broker's publishers send for each peer that is out of reach, and sends it on.

A peer is known by its identity, so both may restart. While it is away, it has a committed offset in the log
of each topic that is published here (`unconfirmed_offsets.py`). When it returns, it is sent the part that it
wants (`backlog_sender.py`). For a neighbour the logs keep every topic. For a broker further away they do so
for the grace period, and then keep only the topics of its durable subscriptions. Otherwise each edge of a
fleet would fill its disk for any other edge that is down.

Peers report no gap for a broker with a store, so this one must send a gap for whatever it has not kept.
A peer that it does not know takes over the offsets of one that has been away since before that peer started.
If there is none, or an older broker is in the way, `catch_up.py` accounts for this run, and a gap for the
earlier ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.log.storage import DURABLE_BIT, IN_REACH, LOST_WRITES
from pubsub_udp.broker.selector import Selector
from pubsub_udp.cluster.links.dial import Dial
from pubsub_udp.cluster.tree.backlog_queries import BacklogQueries
from pubsub_udp.cluster.tree.backlog_sender import BacklogSender
from pubsub_udp.cluster.tree.catch_up import MAX_ABSENT, CatchUp
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.identities import STORE_BIT, key_of
from pubsub_udp.cluster.tree.late_batches import LateBatches, lateness_us
from pubsub_udp.cluster.tree.outbox import Outbox
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.cluster.tree.unconfirmed_offsets import UnconfirmedOffsets
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.matching.names import ALL_LEVELS
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import GapReason
from pubsub_udp.wire.peering import BacklogInterest

# The keys under which a log holds offsets for peers. All have DURABLE_BIT, and no durable name.
#   IN_REACH (1)   all peers in reach together
#   NOT_MET (5)    the peers that a new store calls and has never reached
#   any other      one peer, by `key_of` its identity, with STORE_BIT if it has a store
NOT_MET: Final = 4 | DURABLE_BIT


@dataclass
class Peer:
    key: int
    name: str
    patterns: Sequence[str] = (ALL_LEVELS,)
    left_at: float = NEVER  # Its offsets keep all that was published since. It is NEVER while it is in reach.
    broker: int = 0  # its incarnation, while it is in reach
    gap_before: float | None = None  # Its subscriptions from before this time are owed a gap.
    is_neighbour: bool = False
    awaits_replay: bool = False  # It is new, and `catch_up.py` has not brought it up to date yet.
    left_up_to_date: bool = False  # It had no backlog here when it last left, in this run.
    # These were its patterns during each absence that its backlog comes from.
    kept_patterns: set[tuple[str, ...]] = field(default_factory=set)

    def was_kept(self, topic: str) -> bool:
        return all(Selector(self.name, each, EVERYTHING).includes(topic) for each in self.kept_patterns)


class Backlogs:
    def __init__(
        self,
        core: BrokerCore,
        forwarding: Forwarding,
        outbox: Outbox,
        catch_up: CatchUp,
        queries: BacklogQueries,
    ) -> None:
        self.absent: dict[int, Peer] = {}  # by key
        self._in_reach: dict[int, Peer] = {}
        self._core = core
        self._offsets = core.log.peers
        self._forwarding = forwarding
        self._router = forwarding.router
        self._incarnations = forwarding.incarnations
        self._identities = forwarding.incarnations.identities
        self._outbox = outbox
        self._catch_up = catch_up
        self._queries = queries
        self._unconfirmed = UnconfirmedOffsets(core.log, outbox, core.context.jobs)
        self._late = LateBatches(core.log, self._incarnations.started_at(self._router.tree.own))
        self.senders: dict[int, BacklogSender] = {}  # by incarnation
        self._given_up_at: dict[int, float] = {}  # by key
        self._unlinked: list[Dial] = []
        self.is_keeping = False  # A broker that has never had a peer keeps nothing.
        queries.on_interest = self._on_interest

    @property
    def has_work(self) -> bool:
        return any(each.has_work for each in self.senders.values())

    @property
    def awaited(self) -> list[str]:
        return [each.name for each in self.absent.values() if each.key != NOT_MET]

    def start(self, dials: Sequence[Dial], now: float) -> None:
        """Take up the peers that the store knows."""
        identities, has_lost_writes = self._identities, self._core.log.facts.get(LOST_WRITES)
        if not identities.keeps_backlogs:
            return
        for each in self._offsets.records():
            if each.key != IN_REACH:
                peer = self.absent[each.key] = Peer(each.key, each.client, each.record.patterns, each.used_at)
                peer.gap_before = now if each.record.gap or has_lost_writes else None
                if has_lost_writes:
                    self._save(peer)
        self._unlinked = list(dials)
        if dials and not identities.is_stored:
            gap_before = now if self._incarnations.has_ever_published else None
            self.absent[NOT_MET] = Peer(NOT_MET, dials[0].name, left_at=now, gap_before=gap_before)
            self._save(self.absent[NOT_MET])
        if dials or identities.is_stored:
            self._begin_keeping()

    def on_published(self, topic: str, batch: Batch, now: float) -> None:
        if batch.log_id and topic[0] != "$":
            if lateness_us(batch):
                self._late.add(topic, now)
            end = self._unconfirmed.on_published(topic, batch, self.absent)
            for broker in self._outbox.left_out.get(topic, ()):
                self.senders[broker].on_published(topic, end)
            is_awaited = self.absent or topic in self._outbox.left_out
            if is_awaited and batch.head.first <= self._core.log.last_forwarded_index(
                topic, batch.head.stream
            ):
                self._on_moved_batch(topic, now)

    def _on_moved_batch(self, topic: str, now: float) -> None:
        """Give a gap to the peers that are away or behind, because this batch is in no backlog here.

        Its publisher has moved here and sent it again. The log has it already as a forwarded batch, and
        the broker that forwarded it may have died before it wrote it.
        """
        behind = (
            each for each in self._in_reach.values() if each.broker in self._outbox.left_out.get(topic, ())
        )
        for peer in (*self.absent.values(), *behind):
            peer.gap_before = now
            self._save(peer)
            if peer.broker and self._router.is_ready:
                self.senders[peer.broker].send_gap(now, partial(self._on_gap_confirmed, peer), now)

    def on_epoch(self, before: Tree, now: float) -> None:
        """Call this before the outbox and the catch-up enter the new epoch."""
        tree, identities = self._router.tree, self._identities.by_broker
        self._outbox.take_all_in()
        self._catch_up.in_log, self.senders = set(), {}
        if not self._identities.keeps_backlogs:
            return
        if not self.is_keeping:
            self._begin_keeping()
        # For a moment two runs of one broker can seem to be in reach. The later one counts.
        others = sorted(
            tree.brokers.keys() & identities.keys() - {tree.own}, key=self._incarnations.started_at
        )
        brokers = {key_of(identities[broker]): broker for broker in others}
        self._note_replays()
        self._note_patterns()
        self._on_departures(
            [each for each in self._in_reach.values() if brokers.get(each.key) != each.broker], before, now
        )
        for key, broker in brokers.items():
            if key not in self.absent and key not in self._in_reach:
                self._in_reach[key] = self._meet(key, broker, is_new=broker not in before.brokers)
        neighbours = {hop.broker for hop in self._router.hops.values()}
        for key, broker in brokers.items():
            if key in self.absent:
                self._in_reach[key] = self.absent.pop(key)
            self._serve(self._in_reach[key], broker, broker in neighbours, now)
        names = {links.name for links in tree.brokers.values()}
        for peer in [each for each in self.absent.values() if each.name in names and each.key != NOT_MET]:
            self._remove(peer, now)  # Its name is back with another store.
        self._router.when_settled(partial(self._ask, tree))

    def advance(self, now: float) -> None:
        self._router.update_tree(now)
        for sender in [each for each in self.senders.values() if each.has_work]:
            sender.advance(now)
            if not sender.topics:
                del self.senders[sender.broker]
                self._queries.ask(sender.broker, present=False)

    def review(self, now: float) -> None:
        if not self.is_keeping:
            return
        self._router.update_tree(now)
        self._unconfirmed.review(self._incarnations.detection_time(), now)
        self._note_replays()
        self._note_patterns()
        horizon = now - self._core.context.settings.retention_age
        self._review_dials(now)
        for peer in list(self.absent.values()):
            if not peer.key & STORE_BIT and peer.key != NOT_MET and peer.left_at < horizon:
                self._remove(peer, now)

    def _note_patterns(self) -> None:
        """Store what the peers' durable subscriptions want, if that has changed."""
        if self._identities.has_news:
            self._identities.has_news = False
            for peer in self._in_reach.values():
                if list(peer.patterns) != (patterns := self._patterns_of(peer)):
                    peer.patterns = patterns
                    self._save(peer)

    def give_up(self, name: str, now: float) -> bool:
        """Keep nothing more for the absent peer of that name, and return whether there was one."""
        peers = [each for each in self.absent.values() if each.name == name]
        for peer in peers:
            self._remove(peer, now)
        return bool(peers)

    def listing(self) -> Iterator[dict[str, Any] | None]:
        """Yield a row for each peer that is absent or behind, and None where the caller may pause."""
        behind = (each for each in self._in_reach.values() if each.broker in self.senders)
        for peer in [*self.absent.values(), *behind]:
            topics = messages = size = 0
            for more_messages, more_bytes in self._offsets.waiting(peer.key):
                topics, messages, size = (
                    topics + (more_messages > 0),
                    messages + more_messages,
                    size + more_bytes,
                )
                yield None
            absent_s = None if peer.broker else round(max(0.0, self._core.log.state.now - peer.left_at), 1)
            yield {
                "peer": peer.name,
                "absent_s": absent_s,
                "topics": topics,
                "messages": messages,
                "bytes": size,
            }

    def _begin_keeping(self) -> None:
        self.is_keeping = True
        self._incarnations.store_identity()
        self._unconfirmed.start(self.absent)

    def _on_departures(self, peers: list[Peer], before: Tree, now: float) -> None:
        dead = {broker for links in self._router.tree.brokers.values() for broker in links.dead}
        for peer in peers:
            has_ended = peer.broker in dead or before.brokers[peer.broker].leaving
            if peer.awaits_replay:
                peer.gap_before = now
            peer.left_up_to_date = not self._offsets.topics(peer.key)
            if peer.left_up_to_date:
                peer.kept_patterns.clear()
            peer.broker, peer.left_at, peer.awaits_replay = 0, now, False
            self.absent[peer.key] = self._in_reach.pop(peer.key)
            self._save(peer)
            if has_ended and not peer.key & STORE_BIT:
                self._remove(peer, now)
        while len(self.absent) > MAX_ABSENT:
            self._remove(min(self.absent.values(), key=lambda each: each.left_at), now)
        self._unconfirmed.copy_to([each.key for each in peers if each.key in self.absent])

    def _meet(self, key: int, broker: int, is_new: bool) -> Peer:
        """Work out what is owed to a peer that has no record."""

        def kept_since(peer: Peer) -> float:
            return -NEVER if peer.key == NOT_MET else peer.left_at

        incarnations, peer = self._incarnations, Peer(key, self._router.tree.name_of(broker))
        started_at, gaps = incarnations.started_at(broker), [self._given_up_at.pop(key, None)]
        has_older = (
            self._identities.by_broker[broker].has_older_subscriptions and incarnations.has_ever_published
        )
        self._save(peer)
        complete = (each for each in self.absent.values() if ALL_LEVELS in each.patterns)
        source = min(complete, key=kept_since, default=None)
        if is_new and source and kept_since(source) <= started_at and self._has_way_to(broker):
            for topic in self._offsets.topics(source.key):
                self._offsets.lower(topic, [key], self._offsets.log(topic).committed[source.key])
            gaps += [source.gap_before, source.left_at if has_older and source.key != NOT_MET else None]
        else:
            peer.awaits_replay = incarnations.has_published
            own_start = incarnations.started_at(self._router.tree.own)
            has_missed_a_run = incarnations.had_published_before and started_at < own_start
            gaps += [started_at if has_older else None, own_start if has_missed_a_run else None]
        peer.gap_before = max((each for each in gaps if each is not None), default=None)
        return peer

    def _serve(self, peer: Peer, broker: int, is_neighbour: bool, now: float) -> None:
        """Prepare to send a peer in reach what it is owed."""
        stored = peer.broker, list(peer.patterns), peer.gap_before
        if not peer.broker:
            peer.kept_patterns.add(tuple(peer.patterns))
        peer.is_neighbour &= peer.broker == broker
        peer.is_neighbour |= is_neighbour
        peer.broker, peer.left_at = broker, NEVER
        peer.patterns = self._patterns_of(peer)
        if not self._has_way_to(broker):
            # The backlog cannot pass an older broker. So it is a gap, unless `catch_up.py` owes the same.
            is_owed_by_catch_up = peer.left_up_to_date and broker in self._catch_up.absent
            for topic in self._offsets.topics(peer.key):
                self._offsets.drop(topic, peer.key)
                if not is_owed_by_catch_up:
                    peer.gap_before = now
        elif not peer.awaits_replay:
            self._catch_up.in_log.add(broker)
        if stored != (broker, peer.patterns, peer.gap_before):
            self._save(peer)
        if peer.gap_before is not None or self._offsets.topics(peer.key):
            self.senders[broker] = BacklogSender(
                broker, peer.key, peer.was_kept, self._core.log, self._outbox, self._forwarding, self._late
            )

    def _has_way_to(self, broker: int) -> bool:
        """Return whether all brokers that a batch passes on its way there know of backlogs."""
        way = self._router.tree.way_to(broker, self._router.model.routes_at_the_root)
        return all(each in self._identities.by_broker for each in way)

    def _patterns_of(self, peer: Peer) -> list[str]:
        return [ALL_LEVELS] if peer.is_neighbour else list(self._identities.by_broker[peer.broker].patterns)

    def _ask(self, tree: Tree, now: float) -> None:
        if tree is not self._router.tree:
            return
        self._review_dials(now)
        for peer in self._in_reach.values():
            if sender := self.senders.get(peer.broker):
                if peer.gap_before is not None:
                    sender.send_gap(peer.gap_before, partial(self._on_gap_confirmed, peer), now)
                if sender.topics:
                    self._queries.ask(peer.broker)
                    self._router.when_settled(sender.start)
                else:
                    del self.senders[peer.broker]

    def _on_interest(self, interest: BacklogInterest) -> None:
        if sender := self.senders.get(interest.peer):
            sender.on_interest(interest)

    def _on_gap_confirmed(self, peer: Peer, now: float) -> None:
        peer.gap_before = None
        self._save(peer)

    def _note_replays(self) -> None:
        for peer in self._in_reach.values():
            if peer.awaits_replay and not self._catch_up.owes(peer.broker):
                peer.awaits_replay = False
                self._save(peer)

    def _review_dials(self, now: float) -> None:
        if (not_met := self.absent.get(NOT_MET)) is None:
            return
        edges = self._router.tree.edges
        self._unlinked = [
            each
            for each in self._unlinked
            if not (each.is_self or (each.link and each.link.connection.id in edges))
        ]
        if self._unlinked:
            not_met.name = self._unlinked[0].name
        else:
            self._remove(not_met, now)

    def _save(self, peer: Peer) -> None:
        gap = GapReason.CUT_OFF if peer.gap_before is not None or peer.awaits_replay else 0
        self._offsets.save(peer.key, peer.name, peer.patterns, peer.left_at, gap)

    def _remove(self, peer: Peer, now: float) -> None:
        del self.absent[peer.key]
        self._offsets.remove(peer.key)
        self._given_up_at[peer.key] = now
        if len(self._given_up_at) > MAX_ABSENT:
            del self._given_up_at[next(iter(self._given_up_at))]
