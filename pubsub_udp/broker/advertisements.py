"""Who publishes what, and among those that declare a strength, who owns the topic."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from pubsub_udp.broker.member import Member
from pubsub_udp.matching.filters import EVERYTHING, Filter


class Advertisement(NamedTuple):
    filters: Sequence[Filter] = (EVERYTHING,)
    strength: int | None = None


IMPLICIT: Final = Advertisement()


class Advertisements:
    def __init__(self) -> None:
        self.by_member: dict[Member, dict[str, Advertisement]] = {}
        self._strengths: dict[str, dict[Member, int]] = {}  # by topic

    def put(self, member: Member, topic: str, advertisement: Advertisement) -> None:
        self.withdraw(member, topic)
        self.by_member.setdefault(member, {})[topic] = advertisement
        if advertisement.strength is not None:
            self._strengths.setdefault(topic, {})[member] = advertisement.strength

    def withdraw(self, member: Member, topic: str) -> None:
        withdrawn = self.by_member.get(member, {}).pop(topic, None)
        if withdrawn and withdrawn.strength is not None:
            del self._strengths[topic][member]
            if not self._strengths[topic]:
                del self._strengths[topic]

    def withdraw_implicit(self, member: Member, topic: str) -> None:
        if self.by_member.get(member, {}).get(topic) is IMPLICIT:
            self.withdraw(member, topic)

    def withdraw_all(self, member: Member) -> None:
        for topic in list(self.by_member.get(member, ())):
            self.withdraw(member, topic)
        self.by_member.pop(member, None)

    def owner(self, topic: str, now: float) -> Member | None:
        strengths = self._strengths.get(topic, {})
        live = (member for member in strengths if now < member.away_at)
        return min(live, key=lambda member: (-strengths[member], member.name), default=None)

    def lets_through(self, member: Member, topic: str, now: float) -> bool:
        """Publishing advertises the whole topic, for a client that has advertised nothing on it."""
        advertisement = self.by_member.get(member, {}).get(topic)
        if advertisement is None:
            self.put(member, topic, IMPLICIT)
            return True
        return advertisement.strength is None or self.owner(topic, now) is member
