"""Collects the replica reports of a new view, and decides whether a topic's new owner may go on.

A confirmed message is on a majority of the replicas of its epoch, and a broker that has reported takes
nothing more from earlier epochs. A past epoch is *covered* once those that have not reported are no majority.
When all are covered, the newest reported replica has every confirmed message. Until then the owner waits,
unless it has given up on the missing brokers. In that case it goes on, and subscribers get a gap.
"""

from collections.abc import Iterable
from enum import Enum, auto

from pubsub_udp.cluster.ring.placement import ConsistentHash
from pubsub_udp.wire.copies import ReplicaPosition, ReplicaReport
from pubsub_udp.wire.ring import RingMember, View


class Recovery(Enum):
    LOSSLESS = auto()
    WAIT = auto()
    LOSSY = auto()  # Too many of the replicas are gone for good.


class Handover:
    def __init__(self, view: View) -> None:
        self.positions: dict[str, dict[int, ReplicaPosition]] = {}  # by topic and broker
        self.given_up: set[int] = set()  # brokers whose replicas are no longer waited for
        self._view = view
        self.reported: set[int] = set()
        self._uncovered = {each.epoch: ConsistentHash(each.members, view.copies) for each in view.past}

    @property
    def have_members_reported(self) -> bool:
        return all(member.broker in self.reported for member in self._view.members)

    @property
    def awaited(self) -> set[RingMember]:
        return {member for member in self._missing() if member.broker not in self.given_up}

    @property
    def may_have_lost(self) -> bool:
        return any(
            sum(member.broker in self.given_up for member in placement.members) >= placement.majority
            for placement in self._uncovered.values()
        )

    def add_report(self, broker: int, report: ReplicaReport) -> None:
        for position in report.holdings:
            self.positions.setdefault(position.topic, {})[broker] = position
        if report.is_last:
            self.reported.add(broker)
        self._uncovered = {
            epoch: placement
            for epoch, placement in self._uncovered.items()
            if epoch >= report.complete and not self._covers(placement.members, placement)
        }

    def newest(self, topic: str) -> tuple[int, ReplicaPosition] | None:
        positions = self.positions.get(topic, {}).items()
        return max(positions, key=lambda each: (each[1].epoch, each[1].version), default=None)

    def recovery(self, topic: str) -> Recovery:
        if not self._uncovered:
            return Recovery.LOSSLESS
        # The owner that stamped a replica with its epoch had already recovered all earlier epochs.
        since = newest[1].epoch if (newest := self.newest(topic)) else 0
        missing: list[RingMember] = []
        for epoch, placement in self._uncovered.items():
            if epoch >= since and not self._covers(placement.replicas(topic), placement):
                missing += self._unreported(placement.replicas(topic))
        return self._judge(missing)

    def recovery_of_all(self) -> Recovery:
        """Judge all topics at once, including any of which no replica has been reported."""
        return self._judge(self._missing())

    def _missing(self) -> list[RingMember]:
        return self._unreported(each for placement in self._uncovered.values() for each in placement.members)

    def _unreported(self, members: Iterable[RingMember]) -> list[RingMember]:
        return [member for member in members if member.broker not in self.reported]

    def _covers(self, members: Iterable[RingMember], placement: ConsistentHash) -> bool:
        return len(self._unreported(members)) < placement.majority

    def _judge(self, missing: list[RingMember]) -> Recovery:
        if not missing:
            return Recovery.LOSSLESS
        return Recovery.LOSSY if all(each.broker in self.given_up for each in missing) else Recovery.WAIT
