"""A `World` runs one broker and its clients on a virtual network."""

from typing import Any, Final

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.client.classic import ClassicClient
from pubsub_udp.client.node import ClientNode
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.spool.publisher import Spool
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.node.environment import Environment
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.network import DEFAULT_FAULTS, SOCKET_WINDOW, Network
from pubsub_udp.sim.volume import DATE
from pubsub_udp.transport.node import Address
from pubsub_udp.wire.header import DEFAULT_PORT

BROKER_ADDRESS: Final = ("broker", DEFAULT_PORT)


class World(Network):
    """A client's IP address is its name, unless it is given another."""

    def __init__(
        self,
        seed: int = 0,
        faults: Faults = DEFAULT_FAULTS,
        keys: Keyring | None = None,
        **broker_settings: Any,
    ) -> None:
        super().__init__(seed, faults)
        self._environment = Environment(keys=keys)
        self._broker_settings = BrokerSettings(**broker_settings)
        self.start_broker()

    def start_broker(self) -> None:
        """Start a new broker process, which knows nothing of the one before."""
        self.broker = BrokerNode(
            self._broker_settings, SOCKET_WINDOW, self.new_random(), self.log, self._environment, self.now
        )
        self.broker.core.wall_clock = lambda: DATE + self.now
        self.broker_host = self.add(self.broker, BROKER_ADDRESS)

    def client(
        self,
        name: str,
        address: Address | None = None,
        classic: bool = False,
        window: int = SOCKET_WINDOW,
        spool: Spool | None = None,
        **settings: Any,
    ) -> SimulatedClient:
        chosen = ClientSettings(name=name, **settings)
        node: ClientNode
        if classic:
            node = ClassicClient(chosen, [BROKER_ADDRESS], self.new_random())
        else:
            node = WindowedClient(chosen, [BROKER_ADDRESS], window, self.new_random(), self.log, spool)
        return SimulatedClient(self, node, address or (name, 40000))
