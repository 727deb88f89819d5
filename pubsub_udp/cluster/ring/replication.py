"""Sends the owner's changes to the other holders, and works out which of them are kept."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Final

from pubsub_udp.broker.log.disk_space import footprint
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.log.storage import Entry, Read
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.cluster.ring.checks import require
from pubsub_udp.cluster.ring.mesh import RingPeer
from pubsub_udp.cluster.ring.placement import Placement
from pubsub_udp.wire.copies import (
    AMENDMENT,
    COPY,
    PROBE,
    STATE,
    Amendment,
    Copy,
    ReplicaPosition,
    State,
)
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import Capacity

MAX_LAG: Final = 32 << 20  # bytes; beyond it even a holder that no majority needs is waited for
TRANSFER_READ: Final = 256 << 10
TRANSFER_WINDOW: Final = 1 << 20  # so that live changes never wait long behind a transfer
READS_AT_ONCE: Final = 8
NOT_YET: Final = 1 << 64
# Shares of a disk's reserve. Copies of confirmed messages, and new topics, may take half of it. The copies
# that make a topic's majority may take all, since nobody can read the topic before they are there.
HALF: Final = 0.5
ALL: Final = 1.0

_Change = tuple[int, bytes, float]  # a record's type, body and time


class _Transfer:
    """Brings another copy to the state that ours had. What changes meanwhile follows it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.next = max(state.common, state.head.start)
        self.later: list[_Change] = []
        self.needs = 0  # the room that its next batch waits for


class _Holder:
    """Another broker, for one epoch."""

    def __init__(self, broker: int, fellow: RingPeer | None) -> None:
        self.broker = broker
        self.fellow = fellow
        self.held = 0  # the version that it has answered for
        self.probed = 0
        self.owes = False  # whether it has been sent anything since its last probe
        self.lag = 0
        self.reserved = 0  # of its disk, for the batches that it has not answered for
        self.lag_at: deque[tuple[int, int, int]] = (
            deque()
        )  # by probe: the lag and the room that its answer clears
        self.unprobed_bytes = 0
        self.unprobed_room = 0
        self.stalled: list[_Transfer] = []  # until it has room
        self.transfers: dict[str, _Transfer] = {}
        self.to_read: deque[_Transfer] = deque()
        self.reads = 0
        self.counts_from: dict[str, int] = {}  # by topic: the version that proves its transfer done

    def send(self, change: _Change) -> None:
        self.owes = True
        self.unprobed_bytes += len(change[1])
        if self.fellow:
            self.fellow.send(*change)

    def reserve(self, room: int) -> None:
        self.owes = True
        self.reserved += room
        self.unprobed_room += room

    def version_of(self, topic: str) -> int:
        return self.held if self.held >= self.counts_from.get(topic, 0) else 0

    @property
    def can_read(self) -> bool:
        has_room = self.fellow is not None and self.fellow.copies.undelivered_cost < TRANSFER_WINDOW
        return bool(self.to_read) and self.reads < READS_AT_ONCE and has_room


class Replication:
    """For one epoch. A link that fails ends the epoch, so nothing is ever sent twice."""

    def __init__(
        self,
        epoch: int,
        own: int,
        placement: Placement,
        journal: MessageLog,
        fellow: Callable[[int], RingPeer | None],
        copied: Counter[str],
        capacities: Mapping[int, Capacity],
    ) -> None:
        self._capacities = capacities
        self.epoch = epoch
        self.is_over = False
        self.is_complete = False
        self._copied = copied
        self._own = own
        self._placement = placement
        self._journal = journal
        self._fellow = fellow
        self._members = [each.broker for each in placement.members if each.broker != own]
        self._holders: dict[int, _Holder] = {}
        self._followers: dict[str, list[_Holder]] = {}
        self._ring_has_seen = 0  # the version after which a majority of the ring was still in this epoch
        self._is_lagging = False
        self._first_version = journal.state.commits.version

    @property
    def has_work(self) -> bool:
        return any(holder.owes or holder.can_read for holder in self._holders.values())

    @property
    def is_transferring(self) -> bool:
        return any(holder.transfers for holder in self._holders.values())

    def have_all_held(self, version: int) -> bool:
        return not any(
            holder.owes or (holder.lag_at and holder.lag_at[0][0] <= version)
            for holder in self._holders.values()
        )

    def bring_up(self, log: TopicLog, holdings: dict[int, ReplicaPosition]) -> None:
        """Before the owner's first change of a topic in this epoch."""
        for member in self._placement.holders(log.topic)[1:]:
            theirs = holdings.get(member.broker, ReplicaPosition(log.topic))
            if theirs != log.holding or not log.eras:
                self.transfer(log, member.broker, theirs)

    def transfer(self, log: TopicLog, broker: int, theirs: ReplicaPosition) -> None:
        holder, transfer = self._holder(broker), _Transfer(log.state_for(theirs, self.epoch))
        require(log.topic not in holder.transfers, "a topic is fetched twice")
        holder.transfers[log.topic], holder.counts_from[log.topic] = transfer, NOT_YET
        self._go_on(holder, transfer)

    def send_entry(self, topic: str, version: int, entry: Entry) -> None:
        if self._members:
            body = COPY.encode(Copy(self.epoch, version, entry.start, entry.nice, topic, entry.body))
            self._spread(topic, (Kind.COPY, body, entry.born))
            for holder in self._followers_of(topic):
                holder.reserve(footprint(topic, len(entry.body)))
                if holder.fellow:
                    self._copied[holder.fellow.link.name] += entry.end - entry.start

    def send_amendment(self, amendment: Amendment) -> None:
        if self._members:
            self._spread(amendment.topic, (Kind.AMENDMENT, AMENDMENT.encode(amendment), 0.0))
        if not amendment.head.log:
            self._followers.pop(amendment.topic, None)

    def kept_version(self, topic: str, written: int) -> int:
        if self._is_lagging:
            return 0
        versions = sorted([written, *(holder.version_of(topic) for holder in self._followers_of(topic))])
        kept = versions[-self._placement.majority]
        return min(kept, self._ring_has_seen) if self._members else kept

    def are_all_current(self, log: TopicLog) -> bool:
        versions = (holder.version_of(log.topic) for holder in self._followers_of(log.topic))
        return self.is_complete and all(version >= log.version for version in versions)

    def shortage(self, topic: str, needed: int | None) -> str | None:
        # The holders of a topic that may never be made are not worth remembering.
        holders = self._followers.get(topic) or [
            self._holder(each.broker) for each in self._placement.holders(topic)[1:]
        ]
        for holder in holders:
            if holder.fellow and self._room_at(holder, HALF if needed is None else 0) < (needed or 0):
                name = holder.fellow.link.name
                return f"the disk of the member {name!r} is nearly full, so its topics take no more messages"
        return None

    def resume_transfers(self) -> None:
        """Go on with the transfers that waited for room, if there is some or their messages are gone."""
        for holder in self._holders.values():
            stalled, holder.stalled = holder.stalled, []
            for transfer in stalled:
                log, state = self._journal.state.logs.by_topic.get(transfer.state.topic), transfer.state
                start = log.head.start if log and log.head.log == state.head.log else state.end
                if start > transfer.next or self._fits(holder, transfer):
                    transfer.next = max(transfer.next, start)
                    self._go_on(holder, transfer)
                else:
                    holder.stalled.append(transfer)

    def on_held(self, broker: int, version: int) -> None:
        holder = self._holder(broker)
        require(version <= holder.probed, "a HELD answers no PROBE")
        holder.held = version
        while holder.lag_at and holder.lag_at[0][0] <= version:
            _, lag, room = holder.lag_at.popleft()
            holder.lag -= lag
            holder.reserved -= room
        assert holder.reserved >= 0, "a holder has answered for more room than was reserved"
        if self._members:
            seen = sorted(self._holder(each).held for each in self._members)
            self._ring_has_seen = seen[-((len(seen) + 1) // 2)]
        self._is_lagging = any(each.lag > MAX_LAG for each in self._holders.values())
        self._journal.state.commits.has_progress = True

    def advance(self) -> None:
        version = self._journal.state.commits.version
        # A majority of the copies may be a minority of the ring, so the others are asked too.
        needs_ring = version > max(self._ring_has_seen, self._first_version) and not self._copies_are_quorum
        for holder in map(self._holder, self._members) if needs_ring else ():
            holder.owes |= holder.held == holder.probed < version
        for holder in self._holders.values():
            while holder.can_read:
                self._read(holder, holder.to_read.popleft())
            if holder.owes:
                holder.owes, holder.probed = False, version
                holder.lag_at.append((version, holder.unprobed_bytes, holder.unprobed_room))
                holder.unprobed_bytes = holder.unprobed_room = 0
                if holder.fellow:
                    holder.fellow.send(Kind.PROBE, PROBE.encode((self.epoch, version)))

    @property
    def _copies_are_quorum(self) -> bool:
        return 2 * self._placement.majority > len(self._placement.members)

    def _holder(self, broker: int) -> _Holder:
        return self._holders.get(broker) or self._holders.setdefault(
            broker, _Holder(broker, self._fellow(broker))
        )

    def _fits(self, holder: _Holder, transfer: _Transfer) -> bool:
        majority = self._placement.holders(transfer.state.topic)[: self._placement.majority]
        is_needed = any(each.broker == holder.broker for each in majority)
        return transfer.needs <= self._room_at(holder, ALL if is_needed else HALF)

    def _room_at(self, holder: _Holder, share_of_reserve: float) -> float:
        """Return the room that the holder has told of, less what all owners may have sent it since."""
        if (capacity := self._capacities.get(holder.broker)) is None:
            return inf
        return capacity.room + share_of_reserve * capacity.reserve - len(self._members) * holder.reserved

    def _followers_of(self, topic: str) -> list[_Holder]:
        if topic not in self._followers:
            self._followers[topic] = [
                self._holder(each.broker) for each in self._placement.holders(topic)[1:]
            ]
        return self._followers[topic]

    def _spread(self, topic: str, change: _Change) -> None:
        for holder in self._followers_of(topic):
            holder.lag += len(change[1])
            if transfer := holder.transfers.get(topic):
                transfer.later.append(change)
            else:
                holder.send(change)

    def _read(self, holder: _Holder, transfer: _Transfer) -> None:
        holder.reads += 1
        read = Read(transfer.state.topic, transfer.next, transfer.state.end, TRANSFER_READ)
        self._journal.state.disk.read(read, partial(self._on_read, holder, transfer))

    def _on_read(self, holder: _Holder, transfer: _Transfer, entries: list[Entry], now: float) -> None:
        holder.reads -= 1
        if self.is_over or holder.fellow is None:
            return
        for entry in entries:
            transfer.needs = footprint(transfer.state.topic, len(entry.body))
            if not self._fits(holder, transfer):
                holder.stalled.append(transfer)
                return
            holder.reserve(transfer.needs)
            copy = Copy(self.epoch, 0, entry.start, entry.nice, transfer.state.topic, entry.body)
            holder.fellow.send(Kind.COPY, COPY.encode(copy), self._journal.state.logs.born_for_a_copy(entry))
            transfer.next = entry.end
        if not entries:
            transfer.next = transfer.state.end
        self._go_on(holder, transfer)

    def _go_on(self, holder: _Holder, transfer: _Transfer) -> None:
        state = transfer.state
        if transfer.next < state.end:
            holder.to_read.append(transfer)
            return
        del holder.transfers[state.topic]
        body = STATE.encode(state)
        holder.lag += len(body)
        for change in [(Kind.STATE, body, 0.0), *transfer.later]:
            holder.send(change)
        self._journal.state.commits.version += 1  # which no earlier probe has named
        holder.counts_from[state.topic] = self._journal.state.commits.version
