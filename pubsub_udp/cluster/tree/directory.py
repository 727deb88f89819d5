"""Lists every client of the network: where it is, what it serves, and what strengths it has declared."""

from collections.abc import Callable, Iterator

from pubsub_udp.cluster.tree.flooding import FloodedTable
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.wire.group_calls import GROUP_COMMAND_PREFIX
from pubsub_udp.wire.peering import Claim, Offer, Route


class Directory:
    def __init__(self) -> None:
        self.routes = FloodedTable[Route](lambda route: route.client)
        self.offers = FloodedTable[Offer](lambda offer: offer.command)
        self.claims = FloodedTable[Claim](lambda claim: claim.topic)
        self.changed_clients: dict[str, None] = {}  # Whoever acts on these two empties them.
        self.changed_topics: dict[str, None] = {}
        self.has_group_news = False
        self._claims_by_client = FloodedTable[Claim](lambda claim: claim.client)  # attached to no hop

    def apply(self, update: Route | Offer | Claim, via: Ingress) -> None:
        self.has_group_news |= update.client.startswith(GROUP_COMMAND_PREFIX)
        if isinstance(update, Route):
            self.routes.apply(update, via)
            self.changed_clients[update.client] = None
            for claim in self._claims_by_client.rows.get(update.client, ()):
                self.changed_topics[claim.topic] = None
        elif isinstance(update, Offer):
            self.offers.apply(update, via)
        else:
            self.claims.apply(update, via)
            self.changed_topics[update.topic] = None
            self._claims_by_client.apply(update, via)

    def attach(self, hop: Hop) -> None:
        for table in (self.routes, self.offers, self.claims):
            table.attach(hop)

    def detach(self, hop: Hop) -> None:
        for table in (self.routes, self.offers, self.claims):
            table.detach(hop)

    def route_to(self, client: str, accepts: Callable[[Route], bool] | None = None) -> Route | None:
        """Return the route that counts: a present client beats one that is away, and then the later wins."""
        routes = filter(accepts, self.routes.rows.get(client, ()))
        return max(routes, key=lambda route: (not route.away, route.serial, route.broker), default=None)

    def servers_of(self, command: str) -> list[Route]:
        routes = (self.route_to(offer.client) for offer in self.offers.rows.get(command, ()))
        return [route for route in routes if route and not route.away]

    def remote_claims(self, topic: str) -> Iterator[Claim]:
        return (claim for claim, vias in self.claims.rows.get(topic, {}).items() if any(vias))

    def is_present(self, client: str) -> bool:
        route = self.route_to(client)
        return route is not None and not route.away
