"""Keeps track of the topics that were made by use and are idle, so that they can go without a search.

A topic is idle unless it was created on purpose, something holds it (a subscription that names it, an
advertisement or a will), it has history, or its log has something that a subscription still needs.
An idle topic may be evicted to make room, and one that was only subscribed to expires after the grace period.

Whatever may make a topic idle reports that here. What ends its idleness need not, because each topic is
checked again before it goes.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct

from pubsub_udp.broker.limits import Quota
from pubsub_udp.wire.topic_state import TopicState


class Topic(Struct, gc=False, eq=False):
    """The garbage collector does not visit topics, so none may refer to anything that refers back to it."""

    name: str
    history: int
    origin: TopicState = TopicState.CREATED
    creator: Quota | None = None
    published: int = 0
    suppressed: int = 0  # This counts the messages of publishers that did not own it.


class _Candidates:
    """Lists idle topics in the order in which they would be evicted."""

    def __init__(self) -> None:
        self.unused: OrderedDict[str, None] = OrderedDict()
        # These have a connected publisher, or are in use at another broker. Each has its time of last use.
        self.recent: OrderedDict[str, float] = OrderedDict()


class IdleTopics:
    def __init__(
        self, grace: float, topics: Mapping[str, Topic], has_publishers: Callable[[str], object]
    ) -> None:
        self.is_needed: Callable[[str], bool] = lambda _: False  # The log sets it, to keep its topics.
        self._grace = grace
        self._topics = topics
        self._has_publishers = has_publishers
        self._holds: Counter[str] = Counter()
        self._all = _Candidates()
        self._by_creator: dict[Quota, _Candidates] = {}
        self._expiring: OrderedDict[str, float] = OrderedDict()  # Each has the time since which it is idle.
        self._remote: dict[str, None] = {}  # Another broker will say when these expire.
        self._now = 0.0
        self._due_before = float("-inf")

    def review(self, now: float) -> None:
        """Advance the clock. Topics get the last review's time, so grace counts up to that review."""
        self._due_before, self._now = self._now - self._grace, now

    def hold(self, name: str) -> None:
        self._holds[name] += 1
        self.unlist(name)

    def release(self, name: str) -> None:
        self._holds[name] -= 1
        if not self._holds[name]:
            del self._holds[name]
            self._remote.pop(name, None)
            self.consider(name)

    @contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[None]:
        """Keep the topics of one request from making room for each other."""
        held = list(names)
        for name in held:
            self.hold(name)
        try:
            yield
        finally:
            for name in held:
                self.release(name)

    def consider(self, name: str) -> None:
        """List the topic if it is idle, and unlist it if not. One that is listed keeps its position."""
        if not self._is_idle(name):
            self.unlist(name)
        elif name not in self._all.unused and name not in self._all.recent:
            self._list(name, bool(self._has_publishers(name)))

    def touch(self, name: str) -> None:
        """Note that the topic has been used, or that a publisher has come or left."""
        self.unlist(name)
        self.consider(name)

    def on_published(self, name: str) -> None:
        listed_at = self._all.recent.get(name)
        # Until the next review, listing it again would give it the same time.
        if listed_at == self._now and name not in self._expiring:
            return
        if listed_at is not None or name in self._all.unused:
            self.touch(name)

    def on_used_elsewhere(self, name: str) -> None:
        """Put off its eviction, since another broker has said that it still needs the topic."""
        if self._is_idle(name):
            self._remove_candidate(name)
            self._list(name, True)

    def leave_expiry_to_others(self, name: str) -> None:
        """Do not time a topic that only another broker has subscribers for, since that one does."""
        self._remote[name] = None
        self._expiring.pop(name, None)

    def take_over_expiry(self) -> None:
        """Time all topics here, since the broker that would have said when one expires may be gone."""
        remote, self._remote = self._remote, {}
        for name in remote:
            if self._is_idle(name) and self._topics[name].origin == TopicState.SUBSCRIBED:
                self._expiring[name] = self._now

    def unlist(self, name: str) -> None:
        self._expiring.pop(name, None)
        self._remove_candidate(name)

    def forget(self, name: str) -> None:
        """Forget the topic. Call this before it leaves the table."""
        self.unlist(name)
        self._remote.pop(name, None)

    def may_evict(self, name: str) -> bool:
        is_publishing = (
            self._has_publishers(name) and self._all.recent.get(name, self._now) > self._due_before
        )
        return self._is_idle(name) and not is_publishing

    def may_expire(self, name: str) -> bool:
        is_due = self._expiring.get(name, self._due_before) <= self._due_before
        return is_due and self._is_idle(name) and self._topics[name].origin == TopicState.SUBSCRIBED

    def next_to_evict(self, creator: Quota | None, takes_recent: bool) -> str | None:
        """Return the topic that has been idle longest, of all or of one client's."""
        candidates = self._by_creator.get(creator) if creator else self._all
        while candidates:
            name = next(iter(candidates.unused), None)
            if name is None and takes_recent:
                name = self._first_due(candidates.recent)
            if name is None or self._is_idle(name):
                return name
            self.unlist(name)
        return None

    def next_to_expire(self) -> str | None:
        while (name := self._first_due(self._expiring)) is not None and not self._is_idle(name):
            self.unlist(name)
        return name

    def _first_due(self, times: Mapping[str, float]) -> str | None:
        name = next(iter(times), None)
        return name if name is not None and times[name] <= self._due_before else None

    def _is_idle(self, name: str) -> bool:
        topic = self._topics.get(name)
        if topic is None or topic.origin == TopicState.CREATED or name in self._holds:
            return False
        return not self.is_needed(name)

    def _list(self, name: str, is_recent: bool) -> None:
        topic, lists = self._topics[name], [self._all]
        if creator := topic.creator:
            lists.append(self._by_creator.get(creator) or self._by_creator.setdefault(creator, _Candidates()))
        for candidates in lists:
            if is_recent:
                candidates.recent[name] = self._now
            else:
                candidates.unused[name] = None
        if topic.origin == TopicState.SUBSCRIBED and name not in self._remote:
            self._expiring.setdefault(name, self._now)

    def _remove_candidate(self, name: str) -> None:
        if name not in self._all.unused and name not in self._all.recent:
            return
        creator = self._topics[name].creator
        for candidates in (self._all, self._by_creator[creator]) if creator else (self._all,):
            candidates.unused.pop(name, None)
            candidates.recent.pop(name, None)
        if creator and not (candidates.unused or candidates.recent):
            del self._by_creator[creator]
