"""Sends subscriptions over one link, except those that a wider subscription on that link covers."""

from typing import Final, NamedTuple

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.hop import Hop
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.wire.peering import RemoteSubscription

# Covering only saves traffic, so its cost may be bounded by sending a subscription that need not be sent.
MAX_COMPARED: Final = 32  # This limits the sent filters to compare with, per pattern and set of equalities.
MAX_HANDOVERS: Final = 4  # A subscription moves at most this often from a withdrawn cover to another.


class Interest(NamedTuple):
    pattern: str
    where: str


class _CoveringIndex:
    """Holds the sent subscriptions that a new one is compared with: the latest few of each shape."""

    def __init__(self) -> None:
        self.index: SubscriptionIndex[Interest] = SubscriptionIndex()
        self._by_shape: dict[object, dict[Interest, Filter]] = {}

    def add(self, interest: Interest, where: Filter) -> None:
        alike = self._by_shape.setdefault(_shape(interest, where), {})
        alike[interest] = where
        self.index.add(interest.pattern, where, interest)
        if len(alike) > MAX_COMPARED:
            self.discard(*next(iter(alike.items())))

    def discard(self, interest: Interest, where: Filter) -> None:
        shape = _shape(interest, where)
        if interest in (alike := self._by_shape.get(shape, {})):
            del alike[interest]
            self.index.remove(interest.pattern, where, interest)
            if not alike:
                del self._by_shape[shape]


def _shape(interest: Interest, where: Filter) -> object:
    return interest.pattern, bool(where), frozenset(where.equalities.items())


class ForwardedSubscriptions:
    def __init__(self, hop: Hop, covering: bool, trace: Trace) -> None:
        self._hop = hop
        self._covering = covering
        self._trace = trace
        self._wanted: dict[Interest, tuple[str, Filter]] = {}  # each with a client and its filter
        self._sent: dict[Interest, dict[Interest, int]] = {}  # each with those it covers, and their handovers
        self._covered_by: dict[Interest, Interest] = {}
        self._candidates = _CoveringIndex()

    def want(self, interest: Interest, where: Filter, client: str) -> None:
        before = self._wanted.get(interest)
        self._wanted[interest] = client, where
        if before is None:
            self._send_unless_covered(interest)
        elif (earlier_client := before[0]) != client and interest in self._sent:
            self._hop.update(RemoteSubscription(*interest, client))
            self._hop.update(RemoteSubscription(*interest, earlier_client, present=False))

    def drop(self, interest: Interest) -> None:
        if interest not in self._wanted:
            return
        client, where = self._wanted.pop(interest)
        if wider := self._covered_by.pop(interest, None):
            del self._sent[wider][interest]
            return
        self._candidates.discard(interest, where)
        # Send those that it covered first, so that the link never lacks them.
        for narrower, handovers in self._sent.pop(interest).items():
            del self._covered_by[narrower]
            self._send_unless_covered(narrower, handovers + 1)
        self._hop.update(RemoteSubscription(*interest, client, present=False))

    def drop_all(self) -> None:
        for interest in self._sent:
            client, _ = self._wanted[interest]
            self._hop.update(RemoteSubscription(*interest, client, present=False))

    def _send_unless_covered(self, interest: Interest, handovers: int = 0) -> None:
        client, where = self._wanted[interest]
        may_be_covered = self._covering and handovers <= MAX_HANDOVERS
        if may_be_covered and (wider := self._candidates.index.covering(interest.pattern, where)):
            self._covered_by[interest] = wider
            self._sent[wider][interest] = handovers
            text = f"{wider.pattern} where {wider.where}" if wider.where else wider.pattern
            self._note("covered", interest, client, f"the link already carries {text}")
        else:
            self._sent[interest] = {}
            self._candidates.add(interest, where)
            self._hop.update(RemoteSubscription(*interest, client))
            self._note("forwarded", interest, client)

    def note_repeat(self, interest: Interest, client: str) -> None:
        if interest in self._wanted and self._wanted[interest][0] != client:
            self._note("covered", interest, client, "an equal subscription came first")

    def _note(self, action: str, interest: Interest, client: str, why: str = "") -> None:
        details = {"filter": interest.where, "client": client, "to": self._hop.name, "why": why}
        self._trace.note(action, "subscription", interest.pattern, **details)
