"""Tells the network of this broker's clients, and acts on what it hears of the others."""

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.session import Session
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.peering import Route


class ClientRoutes:
    def __init__(self, router: Router, core: BrokerCore) -> None:
        self._router = router
        self._directory = router.directory
        self._sessions = core.sessions
        self._advertisements = core.topics.advertisements
        self._routes: dict[Session, Route] = {}

    def on_presence(self, session: Session, is_away: bool | None) -> None:
        before = self._routes.pop(session, None)
        if is_away is not None:
            serials = [route.serial for route in self._directory.routes.rows.get(session.name, ())]
            serial = before.serial if before else min(max(serials, default=0) + 1, (1 << 64) - 1)
            own = self._router.tree.own
            route = Route(
                session.name, own, session.instance, serial, session.nice, is_away, session.key_name
            )
            self._routes[session] = route
            self._router.hold(route)
        if before:
            self._router.release(before)

    def admit(self, session: Session) -> Code:
        """Refuse a name that another key holds elsewhere, and a client that has been replaced there."""
        holder = self._directory.route_to(session.name)
        if holder and holder.key != session.key_name:
            return Code.DENIED
        has_successor = holder and not holder.away and holder.instance != session.instance
        return Code.REPLACED if session.is_returning and has_successor else Code.OK

    def act_on_changes(self, now: float) -> None:
        """Apply what has changed elsewhere. Call this only after convergence, since routes flap before."""
        directory = self._directory
        while directory.changed_clients:
            name, _ = directory.changed_clients.popitem()
            holder, session = directory.route_to(name), self._sessions.by_name.get(name)
            is_remote = holder and not holder.away and holder.broker != self._router.tree.own
            if session and holder and is_remote and holder.key == session.key_name:
                self._sessions.yield_name(session, holder.instance, now)
        while directory.changed_topics:
            topic, _ = directory.changed_topics.popitem()
            claims = (each for each in directory.remote_claims(topic) if directory.is_present(each.client))
            self._advertisements.set_remote_strengths(topic, {each.client: each.strength for each in claims})
