"""Records who publishes what. Among publishers that declare a strength, the strongest owns the topic."""

from collections.abc import Callable, Collection, Sequence
from typing import Final, NamedTuple

from pubsub_udp.broker.session import Session
from pubsub_udp.matching.filters import EVERYTHING, Filter


class Advertisement(NamedTuple):
    filters: Sequence[Filter] = (EVERYTHING,)
    strength: int | None = None


IMPLICIT: Final = Advertisement()


class Advertisements:
    def __init__(self, on_change: Callable[[str, str, Advertisement, bool], None]) -> None:
        self.by_session: dict[Session, dict[str, Advertisement]] = {}
        self.remote_strengths: dict[str, dict[str, int]] = {}  # by topic and client
        self._on_change = on_change
        self._strengths: dict[str, dict[Session, int]] = {}  # by topic
        # Most topics have one publisher, which is kept without a dict around it to save memory.
        self._publishers: dict[str, Session | dict[Session, None]] = {}

    def publishers(self, topic: str) -> Collection[Session]:
        """Return this broker's clients that advertise the topic."""
        found = self._publishers.get(topic, ())
        return (found,) if isinstance(found, Session) else found

    def put(self, session: Session, topic: str, advertisement: Advertisement) -> None:
        # The new one is announced first, so that a filter which stays is never withdrawn meanwhile.
        self._on_change(session.name, topic, advertisement, True)
        self.withdraw(session, topic)
        self.by_session.setdefault(session, {})[topic] = advertisement
        others = self._publishers.setdefault(topic, session)
        if isinstance(others, dict):
            others[session] = None
        elif others is not session:
            self._publishers[topic] = {others: None, session: None}
        if advertisement.strength is not None:
            self._strengths.setdefault(topic, {})[session] = advertisement.strength

    def withdraw(self, session: Session, topic: str) -> None:
        withdrawn = self.by_session.get(session, {}).pop(topic, None)
        if withdrawn is None:
            return
        publishers = self._publishers[topic]
        if isinstance(publishers, dict) and len(publishers) > 1:
            del publishers[session]
        else:
            del self._publishers[topic]
        self._on_change(session.name, topic, withdrawn, False)
        if withdrawn.strength is not None:
            del self._strengths[topic][session]
            if not self._strengths[topic]:
                del self._strengths[topic]

    def set_remote_strengths(self, topic: str, strengths: dict[str, int]) -> None:
        if strengths:
            self.remote_strengths[topic] = strengths
        else:
            self.remote_strengths.pop(topic, None)

    def withdraw_implicit(self, session: Session, topic: str) -> None:
        if self.by_session.get(session, {}).get(topic) is IMPLICIT:
            self.withdraw(session, topic)

    def withdraw_all(self, session: Session) -> None:
        for topic in list(self.by_session.get(session, ())):
            self.withdraw(session, topic)
        self.by_session.pop(session, None)

    def owner(self, topic: str, now: float) -> str | None:
        own = self._strengths.get(topic, {})
        strengths = self.remote_strengths.get(topic, {}) | {
            each.name: own[each] for each in own if now < each.away_at
        }
        return min(strengths, key=lambda name: (-strengths[name], name), default=None)

    def for_publication(self, session: Session, topic: str, now: float) -> Advertisement | None:
        """Return the advertisement under which the client publishes, or None if a stronger one does.

        Publishing advertises the whole topic, for a client that has advertised nothing on it.
        """
        advertisement = self.by_session.get(session, {}).get(topic)
        if advertisement is None:
            self.put(session, topic, IMPLICIT)
            return IMPLICIT
        return (
            advertisement
            if advertisement.strength is None or self.owner(topic, now) == session.name
            else None
        )
