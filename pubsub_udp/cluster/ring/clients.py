"""Sends each view to the broker's clients, and drops what they had here for keys that have moved.

Nothing is forwarded in a ring. A client works out the new owners from the view, and asks them again itself.
"""

from pubsub_udp.broker.cluster import Event, PresenceEvent
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.receipt import Then
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.ring.epoch_state import EpochState
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Advertise, Code
from pubsub_udp.wire.ring import REDIRECT


class RingClients:
    """Implements the core's `Events`."""

    def __init__(self, core: BrokerCore, membership: Membership) -> None:
        self._core = core
        self._membership = membership
        self._encoded_view = b""  # without the past views, which clients do not need
        self._deferred: list[Then] = []

    def admit(self, session: Session, now: float) -> Code:
        return Code.OK if self._membership.view else Code.UNAVAILABLE

    def notify(self, event: Event) -> None:
        if isinstance(event, PresenceEvent) and event.is_away is False:
            self._send_view(event.session, self._membership.polled_at)

    def when_settled(self, then: Then, now: float, change: Subscription | Advertise | None = None) -> None:
        """Make a publisher with a strength wait for the others, which may be on their way to this owner."""
        has_strength = isinstance(change, Advertise) and change.has_strength
        if has_strength and self._core.context.placement.awaits_clients:
            self._deferred.append(then)
        else:
            then(now)

    def advance(self, now: float) -> None:
        while self._deferred and not self._core.context.placement.awaits_clients:
            self._deferred.pop(0)(now)

    def on_view(self, before: EpochState | None, after: EpochState, now: float) -> None:
        core, membership, self._encoded_view = self._core, self._membership, b""
        core.publishing.cursors.clear()  # Only the logs know what has survived.
        for session, topics in list(core.topics.advertisements.by_session.items()):
            for topic in [each for each in topics if not after.owns(each)]:
                core.topics.advertisements.withdraw(session, topic)
        if membership.is_member and not membership.knows_subscriptions:
            core.sessions.dismiss_all(now)  # While this broker was out, it did not learn which clients left.
        for session in core.sessions.by_name.values():
            self._drop_moved_keys(session, before, after)
            self._send_view(session, now)
        core.presence.publish_due_wills(now)  # This drops the wills whose topics have moved.
        earlier = before.member_ids if before else after.member_ids
        alive = {membership.own.broker, *membership.statuses}
        is_orderly = earlier != after.member_ids and alive.issuperset(earlier)
        if not is_orderly:  # A newcomer has no subscriptions yet, so the others report for it.
            core.presence.report_lost_announcements(
                lambda client: after.owns(client) or after.placement.owner(client).broker not in earlier
            )

    def _drop_moved_keys(self, session: Session, before: EpochState | None, after: EpochState) -> None:
        core, will = self._core, session.will
        for command in [each for each in core.commands.served_by(session) if not after.owns(each)]:
            core.commands.withdraw(session, command)
        if will and not after.owns(will.topic):
            core.sessions.set_will(session, None)
        if not self._membership.is_member:
            session.watched_until = -NEVER
        elif before and before.owns(session.name):
            session.watched_until = session.away_at

    def _send_view(self, session: Session, now: float) -> None:
        if session.connection and (view := self._membership.view):
            self._encoded_view = self._encoded_view or REDIRECT.encode(view._replace(past=()))
            session.connection.send_ring_view(self._encoded_view, now)
