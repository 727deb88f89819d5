"""Sends an owner's changes to the followers, and works out which changes are *kept*.

Every change has a version. After sending changes the owner sends a PROBE, and the follower answers with HELD
once it has stored all before it. A change is kept when a majority of its topic's replicas has it, and a
majority of the ring has answered in this epoch, so an owner that has been replaced confirms nothing.
A follower that is out of sync gets a transfer first, and counts for that topic only after it. A link that
fails ends the epoch, so nothing is ever sent twice.
"""

from collections import deque
from collections.abc import Mapping
from functools import partial
from math import inf
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.disk_space import footprint
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import Entry, Read
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.cluster.ring.checks import require
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.cluster.ring.mesh import RingPeer
from pubsub_udp.cluster.ring.placement import ConsistentHash
from pubsub_udp.wire.copies import AMENDMENT, COPY, PROBE, STATE, Amendment, Copy, ReplicaPosition, State
from pubsub_udp.wire.handshake import Capability
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import Capacity, View

MAX_LAG: Final = 32 << 20  # Beyond so many bytes, commits wait even for a follower that no majority needs.
TRANSFER_READ: Final = 256 << 10
TRANSFER_WINDOW: Final = 1 << 20  # This keeps live changes from waiting long behind a transfer.
READS_AT_ONCE: Final = 8
NOT_YET: Final = 1 << 64
# Copies of confirmed messages, and new topics, may take half of a disk's reserve. The replicas that
# make a topic's majority may take all, since nobody can read the topic before they are there.
HALF_RESERVE: Final = 0.5
WHOLE_RESERVE: Final = 1.0

_Change = tuple[int, bytes, float]  # a record's type, body and time


class _Transfer:
    """Brings another replica to the state that ours had. Changes made meanwhile are queued behind it."""

    def __init__(self, state: State, retained: Batch | None) -> None:
        self.state = state
        self.retained = retained
        self.next = max(state.common, state.head.start)
        self.queued: list[_Change] = []
        self.needs = 0  # the room that its next batch waits for


class _Follower:
    """Tracks what another broker has been sent in this epoch, and what it has acknowledged."""

    def __init__(self, broker: int, peer: RingPeer | None) -> None:
        self.broker = broker
        self.peer = peer
        self.acknowledged = 0  # a version
        self.probed = 0
        self.needs_probe = False  # It has been sent something since its last probe.
        self.lag = 0  # the bytes of the changes that it has not acknowledged
        self.reserved = 0  # the disk space set aside for the batches that it has not answered for
        self.probes: deque[tuple[int, int, int]] = deque()  # version, and the lag and room that it clears
        self.unprobed_bytes = 0
        self.unprobed_room = 0
        self.stalled: list[_Transfer] = []  # These wait until it has room.
        self.transfers: dict[str, _Transfer] = {}
        self.to_read: deque[_Transfer] = deque()
        self.reads = 0
        self.in_sync_from: dict[str, int] = {}  # by topic: the version that proves its transfer done

    def send(self, change: _Change) -> None:
        self.needs_probe = True
        self.unprobed_bytes += len(change[1])
        if self.peer:
            self.peer.send(*change)

    def reserve(self, room: int) -> None:
        self.needs_probe = True
        self.reserved += room
        self.unprobed_room += room

    def version_of(self, topic: str) -> int:
        return self.acknowledged if self.acknowledged >= self.in_sync_from.get(topic, 0) else 0

    @property
    def can_read(self) -> bool:
        has_room = self.peer is not None and self.peer.channel.undelivered_cost < TRANSFER_WINDOW
        return bool(self.to_read) and self.reads < READS_AT_ONCE and has_room


class Replication:
    """Implements the log's `Replicator` for one epoch."""

    def __init__(
        self, view: View, state: LogState, membership: Membership, capacities: Mapping[int, Capacity]
    ) -> None:
        self.epoch = view.epoch
        self.placement = ConsistentHash(view.members, view.copies)
        self.is_over = False
        self.is_complete = False
        self._state = state
        self._membership = membership
        self._capacities = capacities
        self._copied = membership.mesh.copied
        self._others = [each for each in membership.member_ids if each != membership.own.broker]
        self._is_majority_a_quorum = 2 * self.placement.majority > len(view.members)
        self._followers: dict[int, _Follower] = {}
        self._followers_by_topic: dict[str, list[_Follower]] = {}
        self._quorum_version = 0  # A majority of the ring has acknowledged this version in this epoch.
        self._is_lagging = False
        self._first_version = state.commits.version

    @property
    def has_work(self) -> bool:
        return any(follower.needs_probe or follower.can_read for follower in self._followers.values())

    @property
    def is_transferring(self) -> bool:
        return any(follower.transfers for follower in self._followers.values())

    def are_all_acknowledged(self, version: int) -> bool:
        return not any(
            follower.needs_probe or (follower.probes and follower.probes[0][0] <= version)
            for follower in self._followers.values()
        )

    def sync_followers(self, log: TopicLog, positions: dict[int, ReplicaPosition]) -> None:
        """Start a transfer to each follower that differs. Call this before the topic's first change."""
        for member in self.placement.replicas(log.topic)[1:]:
            theirs = positions.get(member.broker, ReplicaPosition(log.topic))
            if theirs != log.position or not log.epochs:
                self.transfer(log, member.broker, theirs)

    def transfer(self, log: TopicLog, broker: int, theirs: ReplicaPosition) -> None:
        retained = self._state.retained.get(log.topic, self._state.now)
        follower, transfer = self._follower(broker), _Transfer(log.state_for(theirs, self.epoch), retained)
        require(log.topic not in follower.transfers, "a topic is fetched twice")
        follower.transfers[log.topic], follower.in_sync_from[log.topic] = transfer, NOT_YET
        self._continue(follower, transfer)

    def send_entry(self, topic: str, version: int, entry: Entry) -> None:
        if self._others:
            body = COPY.encode(Copy(self.epoch, version, entry.start, entry.nice, topic, entry.body))
            self._send_to_followers(topic, (Kind.COPY, body, entry.born))
            for follower in self._followers_of(topic):
                follower.reserve(footprint(topic, len(entry.body)))
                if follower.peer:
                    self._copied[follower.peer.link.name] += entry.end - entry.start

    def send_amendment(self, amendment: Amendment) -> None:
        if self._others:
            self._send_to_followers(amendment.topic, (Kind.AMENDMENT, AMENDMENT.encode(amendment), 0.0))
        if not amendment.head.log:
            self._followers_by_topic.pop(amendment.topic, None)

    def kept_version(self, topic: str, written: int) -> int:
        if self._is_lagging:
            return 0
        versions = sorted([written, *(follower.version_of(topic) for follower in self._followers_of(topic))])
        kept = versions[-self.placement.majority]
        return min(kept, self._quorum_version) if self._others else kept

    def are_all_current(self, log: TopicLog) -> bool:
        versions = (follower.version_of(log.topic) for follower in self._followers_of(log.topic))
        return self.is_complete and all(version >= log.version for version in versions)

    def shortage(self, topic: str, needed: int | None) -> str | None:
        share_of_reserve = HALF_RESERVE if needed is None else 0
        # The topic may never be made, so its followers are not cached.
        for follower in self._followers_by_topic.get(topic) or self._find_followers(topic):
            if follower.peer and self._room_at(follower, share_of_reserve) < (needed or 0):
                name = follower.peer.link.name
                return f"the disk of the member {name!r} is nearly full, so its topics take no more messages"
        return None

    def resume_transfers(self) -> None:
        """Go on with the transfers that waited for room, if there is some or their messages are gone."""
        for follower in self._followers.values():
            stalled, follower.stalled = follower.stalled, []
            for transfer in stalled:
                log, state = self._state.logs.by_topic.get(transfer.state.topic), transfer.state
                start = log.head.start if log and log.head.log == state.head.log else state.end
                if start > transfer.next or self._fits(follower, transfer):
                    transfer.next = max(transfer.next, start)
                    self._continue(follower, transfer)
                else:
                    follower.stalled.append(transfer)

    def on_acknowledged(self, broker: int, version: int) -> None:
        follower = self._follower(broker)
        require(version <= follower.probed, "a HELD answers no PROBE")
        follower.acknowledged = version
        while follower.probes and follower.probes[0][0] <= version:
            _, lag, room = follower.probes.popleft()
            follower.lag -= lag
            follower.reserved -= room
        assert follower.reserved >= 0, "a follower has answered for more room than was reserved"
        if self._others:
            seen = sorted(self._follower(each).acknowledged for each in self._others)
            self._quorum_version = seen[-((len(seen) + 1) // 2)]
        self._is_lagging = any(each.lag > MAX_LAG for each in self._followers.values())
        self._state.commits.has_progress = True

    def advance(self) -> None:
        version = self._state.commits.version
        # A majority of the replicas may be a minority of the ring, so the others are probed too.
        if version > max(self._quorum_version, self._first_version) and not self._is_majority_a_quorum:
            for follower in map(self._follower, self._others):
                follower.needs_probe |= follower.acknowledged == follower.probed < version
        for follower in self._followers.values():
            while follower.can_read:
                self._read(follower, follower.to_read.popleft())
            if follower.needs_probe:
                follower.needs_probe, follower.probed = False, version
                follower.probes.append((version, follower.unprobed_bytes, follower.unprobed_room))
                follower.unprobed_bytes = follower.unprobed_room = 0
                if follower.peer:
                    follower.peer.send(Kind.PROBE, PROBE.encode((self.epoch, version)))

    def _follower(self, broker: int) -> _Follower:
        if broker not in self._followers:
            self._followers[broker] = _Follower(broker, self._membership.need_peer(broker))
        return self._followers[broker]

    def _fits(self, follower: _Follower, transfer: _Transfer) -> bool:
        majority = self.placement.replicas(transfer.state.topic)[: self.placement.majority]
        is_needed = any(each.broker == follower.broker for each in majority)
        return transfer.needs <= self._room_at(follower, WHOLE_RESERVE if is_needed else HALF_RESERVE)

    def _room_at(self, follower: _Follower, share_of_reserve: float) -> float:
        """Return the room that the follower has reported, less what all owners may have sent it since."""
        if (capacity := self._capacities.get(follower.broker)) is None:
            return inf
        return capacity.room + share_of_reserve * capacity.reserve - len(self._others) * follower.reserved

    def _followers_of(self, topic: str) -> list[_Follower]:
        if topic not in self._followers_by_topic:
            self._followers_by_topic[topic] = self._find_followers(topic)
        return self._followers_by_topic[topic]

    def _find_followers(self, topic: str) -> list[_Follower]:
        return [self._follower(each.broker) for each in self.placement.replicas(topic)[1:]]

    def _send_to_followers(self, topic: str, change: _Change) -> None:
        for follower in self._followers_of(topic):
            follower.lag += len(change[1])
            if transfer := follower.transfers.get(topic):
                transfer.queued.append(change)
            else:
                follower.send(change)

    def _read(self, follower: _Follower, transfer: _Transfer) -> None:
        follower.reads += 1
        read = Read(transfer.state.topic, transfer.next, transfer.state.end, TRANSFER_READ)
        self._state.storage.read(read, partial(self._on_read, follower, transfer))

    def _on_read(self, follower: _Follower, transfer: _Transfer, entries: list[Entry], now: float) -> None:
        follower.reads -= 1
        if self.is_over or follower.peer is None:
            return
        for entry in entries:
            transfer.needs = footprint(transfer.state.topic, len(entry.body))
            if not self._fits(follower, transfer):
                follower.stalled.append(transfer)
                return
            follower.reserve(transfer.needs)
            copy = Copy(self.epoch, 0, entry.start, entry.nice, transfer.state.topic, entry.body)
            follower.peer.send(Kind.COPY, COPY.encode(copy), self._state.logs.born_for_replica(entry))
            transfer.next = entry.end
        if not entries:
            transfer.next = transfer.state.end
        self._continue(follower, transfer)

    def _send_retained(self, follower: _Follower, transfer: _Transfer) -> None:
        """Send it as the transfer's last COPY. An earlier release would take it for a batch of the log."""
        retained, topic, peer = transfer.retained, transfer.state.topic, follower.peer
        if retained and peer and peer.link.connection.parameters.capabilities & Capability.RETAINED:
            body = COPY.encode(Copy(self.epoch, 0, 0, retained.nice, topic, retained.body))
            follower.reserve(footprint(topic, len(retained.body)))
            follower.lag += len(body)
            follower.send((Kind.COPY, body, retained.born))

    def _continue(self, follower: _Follower, transfer: _Transfer) -> None:
        state = transfer.state
        if transfer.next < state.end:
            follower.to_read.append(transfer)
            return
        del follower.transfers[state.topic]
        self._send_retained(follower, transfer)
        body = STATE.encode(state)
        follower.lag += len(body)
        for change in [(Kind.STATE, body, 0.0), *transfer.queued]:
            follower.send(change)
        self._state.commits.version += 1  # No earlier probe has named this version.
        follower.in_sync_from[state.topic] = self._state.commits.version
