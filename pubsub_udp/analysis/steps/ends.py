"""Who is at the two ends of a connection: a client and a broker, or two brokers."""

from collections.abc import Collection, Sequence
from functools import cached_property

from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import link_tables
from pubsub_udp.analysis.steps.brokers import broker_at
from pubsub_udp.analysis.steps.link_tables import Broker, Forward, Hop, View
from pubsub_udp.analysis.steps.message_tables import Role


class Ends:
    def __init__(self, inbox: Inbox, views: Sequence[View], caller: str | None) -> None:
        self.are_brokers = bool(inbox.notes(link_tables.PEERING))
        self.client = None if self.are_brokers else caller
        self._caller = caller if self.are_brokers else None
        self._listener = max(inbox.notes(link_tables.LISTENER_NAMES), default=None) or None
        self._views = views
        self._earliest = min(views, key=lambda view: (view.first_ns, view.client, view.listener, view.file))

    def role(self, from_listener: bool) -> Role:
        if self.are_brokers:
            return Role.FORWARDING
        return Role.DELIVERING if from_listener else Role.PUBLISHING

    def towards(self, from_listener: bool) -> Hop:
        """A client's end has no broker's name."""
        if from_listener:
            return Hop(self._listener, self._caller, self._earliest.listener, self._earliest.client)
        return Hop(self._caller, self._listener, self._earliest.client, self._earliest.listener)

    @cached_property
    def route_columns(self) -> dict[bool, dict[str, int]]:
        """By from_listener."""
        brokers = self._brokers(self._earliest)
        return {
            side: {
                "role": self.role(side),
                "hop": self.towards(side).id,
                "sender_name": brokers[side].name,
                "sender_address": brokers[side].address,
                "receiver_name": brokers[not side].name,
                "receiver_address": brokers[not side].address,
            }
            for side in (False, True)
        }

    def send_sightings(self, outbox: Outbox) -> None:
        start = 0 if self.are_brokers else 1
        outbox.note(
            link_tables.SIGHTED_BROKERS, Key(0), *{(v.file, self._brokers(v)[start:]) for v in self._views}
        )

    def send_forwards(self, carried: Collection[tuple[int, int]], outbox: Outbox) -> None:
        """`carried` are lanes and their streams."""
        for side in (False, True):
            if streams := {stream for lane, stream in carried if lane % 2 == side}:
                senders = {(view.file, self._brokers(view)[side]) for view in self._views}
                outbox.note(
                    link_tables.FORWARDS, Key(0), Forward(self.towards(side).id, [*senders], [*streams])
                )

    def _brokers(self, view: View) -> tuple[Broker, Broker]:
        """The caller and the listener."""
        return broker_at(self._caller, view.client, view.file), broker_at(
            self._listener, view.listener, view.file
        )
