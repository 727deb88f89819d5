"""Says who is at the two ends of a connection: a client and a broker, or two brokers."""

from collections.abc import Collection, Sequence
from functools import cached_property

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import fingerprint
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.brokers import broker_at
from pubsub_udp.analysis.stages.link_tables import Broker, BrokersInFile, ClientHello, Flow, Forward, Hop
from pubsub_udp.analysis.stages.message_tables import Role


def greeting_of(group: Group) -> ClientHello:
    """Return who opened the connection. Without its handshake, the connection's id stands for the run."""
    return min(group.rows(link_tables.GREETINGS), key=repr, default=ClientHello(None, group.key[0]))


class ConnectionEndpoints:
    def __init__(self, group: Group, flows: Sequence[Flow], caller: str | None) -> None:
        self.are_brokers = bool(group.rows(link_tables.PEERING))
        self.client = None if self.are_brokers else caller
        self._caller = caller if self.are_brokers else None
        self._listener = max(group.rows(link_tables.LISTENER_NAMES), default=None) or None
        self._flows = flows
        self._earliest = min(flows, key=lambda flow: (flow.first_ns, flow.client, flow.listener, flow.file))

    def role(self, from_listener: bool) -> Role:
        if self.are_brokers:
            return Role.FORWARDING
        return Role.DELIVERING if from_listener else Role.PUBLISHING

    def towards(self, from_listener: bool) -> Hop:
        """Return the names and addresses of one direction's ends. A client's end has no broker name."""
        if from_listener:
            return Hop(self._listener, self._caller, self._earliest.listener, self._earliest.client)
        return Hop(self._caller, self._listener, self._earliest.client, self._earliest.listener)

    def address_of(self, listener: int) -> str:
        """Return the listener's address that has this fingerprint."""
        addresses = {fingerprint(flow.listener): flow.listener for flow in self._flows}
        return addresses.get(listener, self._earliest.listener)

    @cached_property
    def route_columns(self) -> dict[bool, dict[str, int]]:
        """Return the columns of ROUTES that describe the ends, for each value of from_listener."""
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

    def write_observations(self, output: Collector) -> None:
        start = 0 if self.are_brokers else 1
        output.write(
            link_tables.OBSERVED_BROKERS,
            (0,),
            *{BrokersInFile(v.file, self._brokers(v)[start:]) for v in self._flows},
        )

    def write_forwards(self, carried: Collection[tuple[int, int]], output: Collector) -> None:
        """Write which streams each broker forwarded to the other.

        `carried` are channel ids with their streams."""
        for side in (False, True):
            if streams := {stream for channel_id, stream in carried if channel_id % 2 == side}:
                senders = {BrokersInFile(flow.file, (self._brokers(flow)[side],)) for flow in self._flows}
                output.write(
                    link_tables.FORWARDS, (0,), Forward(self.towards(side).id, (*senders,), (*streams,))
                )

    def _brokers(self, flow: Flow) -> tuple[Broker, Broker]:
        """Return the caller and the listener."""
        return broker_at(self._caller, flow.client, flow.file), broker_at(
            self._listener, flow.listener, flow.file
        )
