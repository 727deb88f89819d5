"""Notices when another broker may have died with confirmed messages that this one never got.

An incarnation is one run of a broker. While it lives, it accounts for its own messages (`outbox.py`).
When it is out of reach for good, this broker's subscribers get a gap, unless one of these is proved:

- It was seen to end, and had brought this broker up to date before.
- It never published. It says so itself when it stops in good order, and its store says so after a crash.

An incarnation that this broker never met counts too. It is inferred from any of these:
- Another broker passes on what it knows of it.
- Its successor's store names it as the last one that published.
- Without a store, its name was away for a while, or clients come back to a name that nobody has met.

A broker that keeps backlogs accounts for all its runs itself, so this concerns only its `$` topics.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.cluster.tree.absent_stores import AbsentStores
from pubsub_udp.cluster.tree.downtime import Downtime
from pubsub_udp.cluster.tree.identities import Identities
from pubsub_udp.cluster.tree.local_delivery import AGE_MARGIN, BROKERS_TOPICS, EVERY_TOPIC, LocalDelivery
from pubsub_udp.cluster.tree.neighbour import Neighbour, Neighbours
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.peering import Identity, Incarnation

LAST_PUBLISHER: Final = "last incarnation that published"  # This is the name of a fact in the store.
KEEPALIVES_UNNOTICED: Final = 5
HANDOVER: Final = 2.0  # A successor has so many seconds to show which streams go on through it.
RESTART_TIME: Final = 1.0  # No process can start, confirm, stop and start again in so many seconds.
MAX_DEPARTED: Final = 1000
PASSED_ON_PER_NAME: Final = 2  # A broker that keeps crashing must not burden every new link.


@dataclass
class _KnownIncarnation:
    state: Incarnation  # Its version is 0 if it does not describe itself, as in the first release.
    started_at: float  # With version 0, this is when it was first heard of.
    heard_at: float
    left_at: float | None  # It is None while the broker is in reach.
    ended_at: float | None = None
    is_up_to_date: bool = False  # This broker has all that it confirmed, or has reported a gap.
    was_killed: bool = False
    has_checked_predecessors: bool = False
    is_given_up: bool = False
    is_succeeded: bool = False
    is_stranger: bool = False  # So far, nothing shows an earlier run of its name.


class Incarnations:
    def __init__(
        self,
        own: int,
        core: BrokerCore,
        local: LocalDelivery,
        neighbours: Neighbours,
        identities: Identities,
        absent_stores: AbsentStores,
        now: float,
    ) -> None:
        last = core.log.facts.get(LAST_PUBLISHER)
        state = Incarnation(own, 1, core.context.settings.name, last is not None, int.from_bytes(last or b""))
        state = state._replace(keepalive_ms=round(core.context.settings.peer_keepalive * 1000))
        self.identities = identities
        self.has_published = False
        self.had_published_before = bool(state.last_publisher)  # in an earlier run
        self._longest_keepalive = core.context.settings.peer_keepalive
        self._own = _KnownIncarnation(state, now, now, None)
        self._known = {own: self._own}
        self._core = core
        self._absent_stores = absent_stores
        self._local = local
        self._neighbours = neighbours
        self._is_in_store = last is not None
        self.downtime = Downtime(core, local, now)
        self._ready_tree: Tree | None = None

    @property
    def has_ever_published(self) -> bool:
        return self.has_published or self.had_published_before

    def store_identity(self) -> None:
        """Record that this broker is part of a network."""
        self.identities.store()
        if not self._is_in_store:
            self._store(0)

    def detection_time(self) -> float:
        """Return how long a broker may have been out of reach before it left the tree, over any link."""
        return KEEPALIVES_UNNOTICED * self._longest_keepalive

    def note_returning_client(self, now: float) -> None:
        if not self._own.state.knows_last_publisher:
            self._announce(self._own.state._replace(has_returners=True), now)

    def started_at(self, broker: int) -> float:
        """Return when a broker in reach started, or minus infinity if it does not say."""
        known = self._known[broker]
        return known.started_at if known.state.version else -NEVER

    def predecessor_left_at(self, broker: int) -> float:
        """Return when the incarnation before a broker in reach left, or infinity if there was none."""
        times = (each.left_at for each in self._predecessors(self._known[broker]))
        return max((each for each in times if each is not None), default=NEVER)

    def note_first_message(self, now: float) -> None:
        """Record it in the store with the message itself, and so before that is confirmed."""
        self.has_published = True
        self._store(self._own.state.broker)
        self._announce(self._own.state._replace(never_published=False), now)

    def set_replaying(self, is_replaying: bool, now: float) -> None:
        self._announce(self._own.state._replace(is_replaying=is_replaying and self.has_published), now)

    def on_link_up(self, neighbour: Neighbour, now: float) -> None:
        self.store_identity()
        self.downtime.on_link_up()
        passed_on = Counter[str]()
        for known in sorted(self._known.values(), key=lambda each: -each.started_at):
            if known.is_succeeded and not known.state.version:
                continue  # Its times are guesses, and its successor says all that matters.
            passed_on[known.state.name] += 1
            if known.left_at is None or passed_on[known.state.name] <= PASSED_ON_PER_NAME:
                neighbour.send(_describe(known, now), now)
                self.identities.send(known.state.broker, neighbour, now)

    def receive_identity(self, identity: Identity, came_from: Neighbour, now: float) -> None:
        if identity.broker in self._known:
            self.identities.receive(identity, came_from, now)

    def receive(self, state: Incarnation, came_from: Neighbour, born: float, now: float) -> None:
        started_at, left_at = born - state.started_us / 1e6, born - state.left_us / 1e6
        known = self._known.get(state.broker)
        is_news = known is None or state.version > known.state.version
        if known is None:
            known = self._known[state.broker] = _KnownIncarnation(state, started_at, now, left_at)
        elif known is self._own:
            return
        elif is_news:
            known.started_at = known.started_at if known.state.version else started_at
            known.state = state
        if (
            state.has_ended
            and known.left_at is not None
            and known.ended_at is None
            and not known.is_succeeded
        ):
            known.state, known.heard_at, known.left_at, known.ended_at = state, now, left_at, left_at
            known.is_up_to_date, known.is_given_up = state.never_published, False
            is_news = True
        if is_news:
            self._longest_keepalive = max(self._longest_keepalive, state.keepalive_ms / 1000)
            self._check_returners(known)
            self._spread(known, came_from, now)

    def on_epoch(self, before: Tree, tree: Tree, now: float) -> None:
        if tree.brokers[tree.own].leaving and not self.has_published:
            self._announce(self._own.state._replace(never_published=True), now)
        dead = {broker for links in tree.brokers.values() for broker in links.dead}
        for broker, links in (before.brokers | tree.brokers).items():
            known = self._known.get(broker)
            if known is None:
                known = self._known[broker] = _KnownIncarnation(
                    Incarnation(broker, 0, links.name), now, now, None
                )
            # The first release does not report a neighbour's goodbye, so there the announcement must do.
            if broker not in dead and not (links.leaving and not known.state.version):
                known.ended_at = None
            elif known.ended_at is None:
                known.ended_at = now
            if broker in tree.brokers:
                known.left_at, known.is_given_up, known.is_succeeded = None, False, False
                known.is_up_to_date &= broker in before.brokers
                if self._keeps_nothing(known):
                    self.downtime.expect_loss()
                    self._check_downtime(known)
                continue
            known.left_at, known.was_killed = now, not links.leaving
            known.is_up_to_date &= known.ended_at is not None and not known.state.is_replaying
            if known.ended_at is not None and known.state.never_published:
                known.is_up_to_date = True

    def on_ready(self, tree: Tree) -> None:
        """Take note that every broker that has anything to replay on this tree has said so by now."""
        if tree is not self._ready_tree:
            self._ready_tree = tree
            for broker in tree.brokers:
                self._known[broker].is_up_to_date = True

    def give_up(self, now: float) -> list[int]:
        """Return the brokers that are awaited no longer, and tell subscribers what they may have missed."""
        given_up: list[int] = []
        for known in list(self._known.values()):
            if not known.has_checked_predecessors and now >= known.heard_at + HANDOVER:
                given_up += self._check_predecessors(known)
        departed = [each for each in self._known.values() if each.left_at is not None]
        excess = len(departed) - MAX_DEPARTED
        for position, known in enumerate(departed):
            if not known.is_given_up and (position < excess or self._is_overdue(known, now)):
                self._give_up_on(known, now)
                given_up.append(known.state.broker)
            if position < excess:
                del self._known[known.state.broker]
                self.identities.forget(known.state.broker)
        self._review_downtime(now)
        return given_up

    def give_up_name(self, name: str, now: float) -> list[int]:
        """Do at once for the absent runs of that name what the end of the grace period would."""
        named = (each for each in self._known.values() if each.state.name == name)
        awaited = [each for each in named if each.left_at is not None and not each.is_given_up]
        for known in awaited:
            self._give_up_on(known, now)
        return [each.state.broker for each in awaited]

    def _keeps_backlogs(self, known: _KnownIncarnation) -> bool:
        return self._absent_stores.accounts_for(known.state.broker)

    def _keeps_nothing(self, known: _KnownIncarnation) -> bool:
        """Return whether it is another broker, which forgets what this one misses while it is down."""
        return not self._keeps_backlogs(known) and known.state.name != self._own.state.name

    def _review_downtime(self, now: float) -> None:
        forgetful = list(filter(self._keeps_nothing, self._known.values()))
        if self.identities.keeps_backlogs and all(each.is_given_up for each in forgetful):
            self.downtime.on_all_peers_keep()
        if forgetful and self.downtime.may_need_gap:
            # This broker's last run has accounted for those that had left well before it did.
            name = self._own.state.name
            ends = (each.left_at for each in self._known.values() if each.state.name == name)
            horizon = max((each for each in ends if each is not None), default=-NEVER) - self.detection_time()
            for known in forgetful:
                if known.left_at is None or (known.left_at >= horizon and now >= known.heard_at + HANDOVER):
                    self._check_downtime(known)

    def _check_downtime(self, known: _KnownIncarnation) -> None:
        """Report a gap if that broker may have confirmed messages before this one started."""
        state = known.state
        is_older = not state.version or (
            known.started_at < self._own.started_at and not state.never_published
        )
        if is_older or state.last_publisher or state.has_returners or not self.identities.keeps_backlogs:
            self.downtime.report()

    def _is_overdue(self, known: _KnownIncarnation, now: float) -> bool:
        assert known.left_at is not None
        is_lost = known.ended_at is not None and not known.is_up_to_date
        patience = HANDOVER if is_lost else self._core.context.settings.grace
        return now >= max(known.left_at + patience, known.heard_at + HANDOVER)

    def _give_up_on(self, known: _KnownIncarnation, now: float) -> None:
        assert known.left_at is not None
        known.is_given_up = True
        if known.state.name == self._own.state.name:
            return  # Subscriptions that outlived this broker's own predecessor were told when they came.
        if known.is_up_to_date:
            self._report_gaps_in_streams(known)
        elif self._keeps_backlogs(known):
            self._local.report_unknown_gap(BROKERS_TOPICS, made_before=known.ended_at or now)
            known.is_up_to_date = known.ended_at is not None
        elif known.ended_at is not None:
            self._report_gap(known.ended_at)
            known.is_up_to_date = True
        elif known.left_at + self._core.context.settings.grace > self._own.started_at:
            self._report_gap(now)  # It may go on confirming, so its successor will bring another gap.

    def _check_predecessors(self, successor: _KnownIncarnation) -> list[int]:
        """Return the incarnations that this one has succeeded."""
        earlier, state = list(self._predecessors(successor)), successor.state
        if successor.left_at is None and any(each.left_at is None for each in earlier):
            return []  # Some link to it has not timed out yet.
        earlier = [each for each in earlier if each.left_at is not None]
        successor.has_checked_predecessors = True
        if state.knows_last_publisher:
            has_missed = self._settle_last_publisher(successor)
            if identity := self.identities.origins.get(state.broker):
                if has_missed:
                    self._local.report_unknown_gap(BROKERS_TOPICS, made_before=successor.started_at)
                others = (
                    each for each in earlier if self.identities.origins.get(each.state.broker) != identity
                )
                has_missed = not all(each.is_up_to_date for each in others)
        else:
            ends = [each.ended_at for each in earlier if each.ended_at is not None]
            was_away = state.version > 0 and successor.started_at - max(ends, default=NEVER) > RESTART_TIME
            has_missed = was_away or not all(each.is_up_to_date for each in earlier)
        if has_missed:
            self._report_gap(successor.started_at)
        elif state.version and not state.knows_last_publisher and not earlier:
            successor.is_stranger = True
            self._check_returners(successor)
            # Two brokers that keep backlogs remember each other in their stores.
            if successor.is_stranger and not (
                self.identities.keeps_backlogs and self._keeps_backlogs(successor)
            ):
                self._suspect_forgotten_name(successor)
        for each in earlier:
            if not has_missed and not each.is_given_up:
                self._report_gaps_in_streams(each)
            each.is_up_to_date = each.is_given_up = each.is_succeeded = True
        return [each.state.broker for each in earlier]

    def _check_returners(self, known: _KnownIncarnation) -> None:
        if known.is_stranger and known.state.has_returners:
            known.is_stranger = False
            self._report_gap(known.started_at)

    def _suspect_forgotten_name(self, stranger: _KnownIncarnation) -> None:
        """Report a gap to the subscriptions that predate every known incarnation, since they may be owed one.

        If no broker remembers this broker's last run, the network has lost its memory. A broker that seems
        new may then succeed one that only those subscriptions have met.
        """
        own = self._own
        others = (each for each in self._known.values() if each is not own)
        if stranger.started_at > own.started_at and all(each.state.name != own.state.name for each in others):
            oldest = min(each.started_at for each in self._known.values())
            self._local.report_unknown_gap(EVERY_TOPIC, made_before=oldest - AGE_MARGIN)

    def _settle_last_publisher(self, successor: _KnownIncarnation) -> bool:
        """Return whether its messages may be missing. It is remembered, so that it causes only one gap."""
        broker, name, time = successor.state.last_publisher, successor.state.name, successor.started_at
        if not broker:
            return False
        known = self._known.get(broker)
        if known is None and self._keeps_backlogs(successor):
            return True  # A record of it would be passed on as that of a broker without a store.
        if known is None:
            state = Incarnation(broker, 0, name)
            known = self._known[broker] = _KnownIncarnation(
                state, time, time, time, time, has_checked_predecessors=True
            )
        has_missed = not known.is_up_to_date
        known.is_up_to_date = known.is_given_up = known.is_succeeded = True
        return has_missed

    def _predecessors(self, successor: _KnownIncarnation) -> Iterator[_KnownIncarnation]:
        for each in self._known.values():
            is_earlier = each.started_at < successor.started_at and not each.is_succeeded
            if is_earlier and each.state.name == successor.state.name:
                yield each

    def _report_gap(self, until: float) -> None:
        """Tell the subscriptions made by then. One that is older than this broker was told when it came."""
        if until > self._own.started_at:
            self._local.report_unknown_gap(EVERY_TOPIC, made_before=until)

    def _report_gaps_in_streams(self, known: _KnownIncarnation) -> None:
        if known.was_killed and not self._keeps_backlogs(known):
            self._local.report_gaps_in_streams_from(known.state.broker)

    def _store(self, last_publisher: int) -> None:
        self._is_in_store = True
        self._core.log.set_fact(LAST_PUBLISHER, last_publisher.to_bytes(8))

    def _announce(self, state: Incarnation, now: float) -> None:
        if state != self._own.state:
            self._own.state = state._replace(version=state.version + 1)
            self._spread(self._own, None, now)

    def _spread(self, known: _KnownIncarnation, came_from: Neighbour | None, now: float) -> None:
        """Send it over every link at once, like news of links, so that it precedes the next tree's phases."""
        for neighbour in self._neighbours.by_link.values():
            if neighbour is not came_from:
                neighbour.send(_describe(known, now), now)


def _describe(known: _KnownIncarnation, now: float) -> Incarnation:
    def ago_us(time: float) -> int:
        return min(max(0, int((now - time) * 1e6)), (1 << 64) - 1)

    left_at = known.left_at if known.ended_at is None else known.ended_at
    return known.state._replace(
        started_us=ago_us(known.started_at),
        left_us=0 if known.left_at is None or left_at is None else ago_us(left_at),
        has_ended=known.left_at is not None and known.ended_at is not None,
    )
