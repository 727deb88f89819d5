"""Holds what the runtime or the simulator tells a broker of its surroundings when it starts."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.log.storage import Contents
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.node import Address
from pubsub_udp.wire.handshake import ALL_CAPABILITIES


class Environment(NamedTuple):
    address: Address = ("", 0)  # the address of its socket
    announced: tuple[str, int] = ("", 0)  # Others reach it here. Without a host, a ring tells it one.
    peers: Sequence[Destination | Sequence[Address]] = ()  # Each has all its addresses.
    store: Contents | None = None
    keys: Keyring | None = None
    capabilities: int = ALL_CAPABILITIES  # The simulator leaves some out, to mix releases.
    has_mqtt: bool = False  # The runtime listens for MQTT clients.


NOWHERE: Final = Environment()
