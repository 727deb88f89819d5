"""What an owner has heard of its topics' copies in a new view, and whether that is enough to go on.

A confirmed message is on a majority of the copies of its epoch. Those that have reported take nothing more
from an earlier epoch. So once they meet every such majority, the best copy among them has all that was
ever confirmed.
"""

from collections.abc import Iterable
from enum import Enum, auto

from pubsub_udp.cluster.ring.placement import Placement
from pubsub_udp.wire.copies import ReplicaPosition, ReplicaReport
from pubsub_udp.wire.ring import RingMember, View


class Verdict(Enum):
    WHOLE = auto()
    WAIT = auto()
    LOSSY = auto()  # too many of the holders are gone for good


class Handover:
    def __init__(self, view: View) -> None:
        self.holdings: dict[str, dict[int, ReplicaPosition]] = {}  # by topic and broker
        self.written_off: set[int] = set()  # brokers whose copies are no longer waited for
        self._view = view
        self.heard: set[int] = set()
        self._doubtful = {each.epoch: Placement(each.members, view.copies) for each in view.past}

    @property
    def has_heard_members(self) -> bool:
        return all(member.broker in self.heard for member in self._view.members)

    @property
    def awaited(self) -> set[RingMember]:
        unheard = (each for placement in self._doubtful.values() for each in self._unheard(placement.members))
        return {member for member in unheard if member.broker not in self.written_off}

    @property
    def may_have_lost(self) -> bool:
        return any(
            sum(member.broker in self.written_off for member in placement.members) >= placement.majority
            for placement in self._doubtful.values()
        )

    def hear(self, broker: int, report: ReplicaReport) -> None:
        for holding in report.holdings:
            self.holdings.setdefault(holding.topic, {})[broker] = holding
        if report.is_last:
            self.heard.add(broker)
        self._doubtful = {
            epoch: placement
            for epoch, placement in self._doubtful.items()
            if epoch >= report.complete and len(self._unheard(placement.members)) >= placement.majority
        }

    def best(self, topic: str) -> tuple[int, ReplicaPosition] | None:
        copies = self.holdings.get(topic, {}).items()
        return max(copies, key=lambda each: (each[1].epoch, each[1].version), default=None)

    def verdict(self, topic: str) -> Verdict:
        if not self._doubtful:
            return Verdict.WHOLE
        # A copy was stamped with its epoch by an owner that had merged all those before.
        since = best[1].epoch if (best := self.best(topic)) else 0
        return self._judge(
            [
                unheard
                for epoch, placement in self._doubtful.items()
                if epoch >= since
                and len(unheard := self._unheard(placement.holders(topic))) >= placement.majority
            ]
        )

    def verdict_on_all(self) -> Verdict:
        """For any topic that there may be, also one of which no copy has been heard."""
        return self._judge([self._unheard(placement.members) for placement in self._doubtful.values()])

    def _unheard(self, members: Iterable[RingMember]) -> list[RingMember]:
        return [member for member in members if member.broker not in self.heard]

    def _judge(self, lacking: list[list[RingMember]]) -> Verdict:
        if not lacking:
            return Verdict.WHOLE
        is_hopeless = all(member.broker in self.written_off for members in lacking for member in members)
        return Verdict.LOSSY if is_hopeless else Verdict.WAIT
