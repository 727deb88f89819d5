"""Tells the network of this broker's clients, and acts on what it hears of the others."""

from pubsub_udp.broker.advertisements import Advertisements
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.peering import Route


class ClientRoutes:
    def __init__(self, router: Router, sessions: Sessions, advertisements: Advertisements) -> None:
        self._router = router
        self._directory = router.directory
        self._sessions = sessions
        self._advertisements = advertisements
        self._routes: dict[Member, Route] = {}

    def on_presence(self, member: Member, is_away: bool | None) -> None:
        before = self._routes.pop(member, None)
        if is_away is not None:
            serials = [route.serial for route in self._directory.routes.rows.get(member.name, ())]
            serial = before.serial if before else min(max(serials, default=0) + 1, (1 << 64) - 1)
            route = Route(
                member.name,
                self._router.tree.own,
                member.instance,
                serial,
                member.nice,
                is_away,
                member.key_name,
            )
            self._routes[member] = route
            self._router.hold(route)
        if before:
            self._router.release(before)

    def objection(self, rts: Rts, key_name: str) -> Code:
        """A client that was replaced and missed the news must not push its successor out in turn."""
        holder = self._directory.route_to(rts.name)
        if holder and holder.key != key_name:
            return Code.DENIED
        was_replaced = rts.returning and holder and not holder.away and holder.instance != rts.instance
        return Code.REPLACED if was_replaced else Code.OK

    def act_on_changes(self, now: float) -> None:
        """Only while the tables are right: as the tree changes, what lies beyond a link goes and returns."""
        directory = self._directory
        while directory.changed_clients:
            name, _ = directory.changed_clients.popitem()
            holder, session = directory.route_to(name), self._sessions.by_name.get(name)
            is_distant = holder and not holder.away and holder.broker != self._router.tree.own
            if session and holder and is_distant and holder.key == session.member.key_name:
                self._sessions.yield_name(session, holder.instance, now)
        while directory.changed_topics:
            topic, _ = directory.changed_topics.popitem()
            claims = [each for each in directory.distant_claims(topic) if directory.is_present(each.client)]
            self._advertisements.set_rivals(topic, {claim.client: claim.strength for claim in claims})
