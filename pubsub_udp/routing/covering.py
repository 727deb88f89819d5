"""The subscriptions that one link carries, and those that it is spared because a wider one covers them."""

from typing import NamedTuple

from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.routing.hop import Hop
from pubsub_udp.routing.trace import Trace
from pubsub_udp.wire.peering import Line


class Interest(NamedTuple):
    pattern: str
    where: str


class _Wanted(NamedTuple):
    client: str
    where: Filter


class Carried:
    def __init__(self, hop: Hop, covering: bool, trace: Trace) -> None:
        self._hop = hop
        self._covering = covering
        self._trace = trace
        self._wanted: dict[Interest, _Wanted] = {}
        self._sent: dict[Interest, dict[Interest, None]] = {}  # each with those that it covers
        self._covered_by: dict[Interest, Interest] = {}
        self._index: SubscriptionIndex[Interest] = SubscriptionIndex()  # of the sent

    def want(self, interest: Interest, where: Filter, client: str) -> None:
        before, self._wanted[interest] = self._wanted.get(interest), _Wanted(client, where)
        if before is None:
            self._offer(interest)
        elif before.client != client and interest in self._sent:
            self._hop.update(Line(*interest, client))
            self._hop.update(Line(*interest, before.client, present=False))

    def drop(self, interest: Interest) -> None:
        wanted = self._wanted.pop(interest, None)
        if wanted is None:
            return
        if wider := self._covered_by.pop(interest, None):
            del self._sent[wider][interest]
            return
        self._index.remove(interest.pattern, wanted.where, interest)
        for narrower in self._sent.pop(interest):  # first, so that the link never lacks them
            del self._covered_by[narrower]
            self._offer(narrower)
        self._hop.update(Line(*interest, wanted.client, present=False))

    def drop_all(self) -> None:
        for interest in self._sent:
            self._hop.update(Line(*interest, self._wanted[interest].client, present=False))

    def _offer(self, interest: Interest) -> None:
        client, where = self._wanted[interest]
        if self._covering and (wider := self._index.covering(interest.pattern, where)):
            self._covered_by[interest] = wider
            self._sent[wider][interest] = None
            self._note("covered", interest, f"the link already carries {_describe(wider)}")
        else:
            self._sent[interest] = {}
            self._index.add(interest.pattern, where, interest)
            self._hop.update(Line(*interest, client))
            self._note("forwarded", interest)

    def note_repeat(self, interest: Interest, client: str) -> None:
        if interest in self._wanted and self._wanted[interest].client != client:
            self._note("covered", interest, "an equal subscription came first", client)

    def _note(self, action: str, interest: Interest, why: str = "", client: str = "") -> None:
        client = client or self._wanted[interest].client
        self._trace.note(
            action,
            "subscription",
            interest.pattern,
            filter=interest.where,
            client=client,
            to=self._hop.name,
            why=why,
        )


def _describe(interest: Interest) -> str:
    return f"{interest.pattern} where {interest.where}" if interest.where else interest.pattern
