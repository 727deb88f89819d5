"""Floods facts to every broker of the tree. Equal facts from one side cross a link only once."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.wire.peering import Claim, Offer, RemoteAdvertisement, RemoteSubscription, Route

Flooded = TypeVar("Flooded", RemoteSubscription, RemoteAdvertisement, Claim, Route, Offer)


class FloodedTable(Generic[Flooded]):
    def __init__(self, subject: Callable[[Flooded], str]) -> None:
        self.rows: dict[str, dict[Flooded, dict[Ingress, None]]] = {}  # by subject
        self._subject: Callable[[Flooded], str] = subject
        self._hops: list[Hop] = []

    def apply(self, update: Flooded, via: Ingress) -> Sequence[Hop]:
        """Store or remove a fact, and return the hops that the update was passed on to."""
        fact, subject = update._replace(present=True), self._subject(update)
        facts = self.rows.setdefault(subject, {})
        others = facts.setdefault(fact, {})
        others.pop(via, None)
        # A hop needs the update unless the fact also comes from some other side.
        targets = [hop for hop in self._hops if hop is not via and all(each is hop for each in others)]
        for hop in targets:
            hop.update(update)
        if update.present:
            others[via] = None
        elif not others:
            del facts[fact]
            if not facts:
                del self.rows[subject]
        return targets

    def attach(self, hop: Hop) -> None:
        self._hops.append(hop)
        self._send_all(hop, True)

    def detach(self, hop: Hop) -> None:
        self._hops.remove(hop)
        self._send_all(hop, False)

    def _send_all(self, hop: Hop, present: bool) -> None:
        for facts in self.rows.values():
            for fact in facts:
                hop.update(fact._replace(present=present))
