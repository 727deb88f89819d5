"""Defines the parameters that a handshake settles for its connection."""

from typing import Final, NamedTuple

from pubsub_udp.wire.handshake import Capability, Repair

SHORTEST_KEEPALIVE: Final = 0.01
LONGEST_KEEPALIVE: Final = 3600.0
# This many streams of one channel can have a binding at a time. A client's channel carries only one.
BINDINGS_FROM_A_BROKER: Final = 64
BINDINGS_FROM_A_CLIENT: Final = 1


class TransportParameters(NamedTuple):
    connection_id: int
    is_listener: bool
    keepalive: float
    rtt: float
    peer_credit: int
    peer_window: int
    datagram_size: int
    datagram_limit: int
    nice: int
    capabilities: int = 0
    repair: int = Repair.OFF
    is_metered: bool = False
    is_between_brokers: bool = False

    @property
    def is_compact(self) -> bool:
        return bool(self.capabilities & Capability.COMPACT)

    @property
    def repair_in_force(self) -> int:
        return self.repair if self.is_compact and self.capabilities & Capability.REPAIR else Repair.OFF

    @property
    def is_lean(self) -> bool:
        return self.is_between_brokers and bool(self.capabilities & Capability.LEAN_LINKS)

    @property
    def may_coalesce(self) -> bool:
        """Return whether small records may wait to share a datagram, where that saves bytes that count."""
        return self.is_lean and self.repair_in_force != Repair.MAX

    def bindings_from(self, is_listener: bool) -> int:
        return BINDINGS_FROM_A_BROKER if is_listener or self.is_between_brokers else BINDINGS_FROM_A_CLIENT
