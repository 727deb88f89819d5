"""Every client of the network: where it is, what it serves, and the strengths that it has declared."""

from collections.abc import Callable, Iterator

from pubsub_udp.cluster.tree.flooding import FloodedTable
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.wire.peering import Claim, Offer, Route


def precedence(route: Route) -> tuple[bool, int, int]:
    """Of two routes to one name, the greater holds."""
    return not route.away, route.serial, route.broker


class Directory:
    def __init__(self) -> None:
        self.routes = FloodedTable[Route](lambda route: route.client)
        self.offers = FloodedTable[Offer](lambda offer: offer.command)
        self.claims = FloodedTable[Claim](lambda claim: claim.topic)
        self.changed_clients: dict[str, None] = {}  # these two are emptied by whoever acts on them
        self.changed_topics: dict[str, None] = {}
        self._claimed: dict[str, dict[tuple[Claim, Ingress], None]] = {}  # by client

    def apply(self, update: Route | Offer | Claim, via: Ingress) -> None:
        if isinstance(update, Route):
            self.routes.apply(update, via)
            self.changed_clients[update.client] = None
            self.changed_topics |= {claim.topic: None for claim, _ in self._claimed.get(update.client, ())}
        elif isinstance(update, Offer):
            self.offers.apply(update, via)
        else:
            self.claims.apply(update, via)
            self.changed_topics[update.topic] = None
            self._note_claim(update, via)

    def attach(self, hop: Hop) -> None:
        for table in (self.routes, self.offers, self.claims):
            table.attach(hop)

    def detach(self, hop: Hop) -> None:
        for table in (self.routes, self.offers, self.claims):
            table.detach(hop)

    def route_to(self, client: str, accepts: Callable[[Route], bool] | None = None) -> Route | None:
        return max(filter(accepts, self.routes.rows.get(client, ())), key=precedence, default=None)

    def servers_of(self, command: str) -> list[Route]:
        routes = (self.route_to(offer.client) for offer in self.offers.rows.get(command, ()))
        return [route for route in routes if route and not route.away]

    def remote_claims(self, topic: str) -> Iterator[Claim]:
        return (claim for claim, vias in self.claims.rows.get(topic, {}).items() if any(vias))

    def is_present(self, client: str) -> bool:
        route = self.route_to(client)
        return route is not None and not route.away

    def _note_claim(self, update: Claim, via: Ingress) -> None:
        claimed = self._claimed.setdefault(update.client, {})
        if update.present:
            claimed[update, via] = None
        else:
            del claimed[update._replace(present=True), via]
        if not claimed:
            del self._claimed[update.client]
