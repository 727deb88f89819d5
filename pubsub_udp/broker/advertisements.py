"""Who publishes what, and among those that declare a strength, who owns the topic."""

from collections.abc import Callable, Collection, Sequence
from typing import Final, NamedTuple

from pubsub_udp.broker.session import Member
from pubsub_udp.matching.filters import EVERYTHING, Filter


class Advertisement(NamedTuple):
    filters: Sequence[Filter] = (EVERYTHING,)
    strength: int | None = None


IMPLICIT: Final = Advertisement()


class Advertisements:
    def __init__(self, on_change: Callable[[Member, str, Advertisement, bool], None]) -> None:
        self.by_member: dict[Member, dict[str, Advertisement]] = {}
        self.rivals: dict[str, dict[str, int]] = {}  # strengths at other brokers, by topic and client
        self._on_change = on_change
        self._strengths: dict[str, dict[Member, int]] = {}  # by topic
        # Most topics have one publisher, which is kept without a dict around it to save memory.
        self._publishers: dict[str, Member | dict[Member, None]] = {}

    def publishers(self, topic: str) -> Collection[Member]:
        """Return this broker's clients that advertise the topic."""
        found = self._publishers.get(topic, ())
        return (found,) if isinstance(found, Member) else found

    def put(self, member: Member, topic: str, advertisement: Advertisement) -> None:
        self._on_change(member, topic, advertisement, True)  # first, so that what stays is never withdrawn
        self.withdraw(member, topic)
        self.by_member.setdefault(member, {})[topic] = advertisement
        others = self._publishers.setdefault(topic, member)
        if isinstance(others, dict):
            others[member] = None
        elif others is not member:
            self._publishers[topic] = {others: None, member: None}
        if advertisement.strength is not None:
            self._strengths.setdefault(topic, {})[member] = advertisement.strength

    def withdraw(self, member: Member, topic: str) -> None:
        withdrawn = self.by_member.get(member, {}).pop(topic, None)
        if withdrawn is None:
            return
        publishers = self._publishers[topic]
        if isinstance(publishers, dict) and len(publishers) > 1:
            del publishers[member]
        else:
            del self._publishers[topic]
        self._on_change(member, topic, withdrawn, False)
        if withdrawn.strength is not None:
            del self._strengths[topic][member]
            if not self._strengths[topic]:
                del self._strengths[topic]

    def set_rivals(self, topic: str, strengths: dict[str, int]) -> None:
        if strengths:
            self.rivals[topic] = strengths
        else:
            self.rivals.pop(topic, None)

    def withdraw_implicit(self, member: Member, topic: str) -> None:
        if self.by_member.get(member, {}).get(topic) is IMPLICIT:
            self.withdraw(member, topic)

    def withdraw_all(self, member: Member) -> None:
        for topic in list(self.by_member.get(member, ())):
            self.withdraw(member, topic)
        self.by_member.pop(member, None)

    def owner(self, topic: str, now: float) -> str | None:
        own = self._strengths.get(topic, {})
        strengths = self.rivals.get(topic, {}) | {each.name: own[each] for each in own if now < each.away_at}
        return min(strengths, key=lambda name: (-strengths[name], name), default=None)

    def lets_through(self, member: Member, topic: str, now: float) -> Advertisement | None:
        """Publishing advertises the whole topic, for a client that has advertised nothing on it."""
        advertisement = self.by_member.get(member, {}).get(topic)
        if advertisement is None:
            self.put(member, topic, IMPLICIT)
            return IMPLICIT
        return (
            advertisement if advertisement.strength is None or self.owner(topic, now) == member.name else None
        )
