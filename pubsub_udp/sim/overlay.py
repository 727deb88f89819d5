"""An `Overlay` runs linked brokers and their clients on a virtual network.

A host's IP address is its name.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.spool.publisher import Spool
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.node.environment import Environment
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.disks import SimulatedDisk
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.network import DEFAULT_FAULTS, SOCKET_WINDOW, Host, Network
from pubsub_udp.sim.tcp import TcpListener
from pubsub_udp.sim.volume import DATE
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from pubsub_udp.wire.header import DEFAULT_PORT


class Overlay(Network):
    def __init__(
        self,
        links: Iterable[tuple[str, str]],
        seed: int = 0,
        faults: Faults = DEFAULT_FAULTS,
        stores: bool | Callable[[Network], SimulatedDisk] = False,
        keys: Keyring | None = None,
        capabilities: Mapping[str, int] | None = None,
        mqtt: bool = False,
        **settings: Any,
    ) -> None:
        """The first broker of each link calls the second. `stores` may be a function that makes each disk."""
        super().__init__(seed, faults)
        self.links = list(links)
        self.brokers: dict[str, BrokerNode] = {}
        self.broker_hosts: dict[str, Host] = {}
        self.disks: dict[str, SimulatedDisk] = {}
        self.capabilities: dict[str, int] = dict(capabilities or {})  # of the brokers that lack some
        self.listeners: dict[str, TcpListener] = {}  # for MQTT
        self._has_mqtt = mqtt
        self._stores = stores
        self._keys = keys
        self._settings = settings
        self._clients = 0
        for name in dict.fromkeys(name for link in self.links for name in link):
            self.start_broker(name)

    def start_broker(self, host: str, **settings: Any) -> BrokerNode:
        """Start a new broker process, which knows only what its disk holds."""
        chosen = BrokerSettings(**{"name": host, **self._settings, **settings})
        if self._stores and host not in self.disks:
            self.disks[host] = (
                self._stores(self) if callable(self._stores) else SimulatedDisk(self.new_random())
            )
        address, disk = (host, DEFAULT_PORT), self.disks.get(host)
        peers = [[(called, DEFAULT_PORT)] for caller, called in self.links if caller == host]
        environment = Environment(
            address,
            address,
            peers,
            disk.load() if disk else None,
            self._keys,
            self.capabilities.get(host, ALL_CAPABILITIES),
            self._has_mqtt,
        )
        broker = self.brokers[host] = BrokerNode(
            chosen, SOCKET_WINDOW, self.new_random(), self.log, environment, self.now
        )
        broker.core.wall_clock = lambda: DATE + self.now
        self.broker_hosts[host] = self.add(broker, address)
        if disk:
            disk.connect(broker, self.broker_hosts[host], self)
        if self._has_mqtt:
            self.listeners[host] = TcpListener(self, broker, self.broker_hosts[host])
        return broker

    def kill_broker(self, host: str, closes_port: bool = False, has_crashed: bool = True) -> None:
        del self.brokers[host]
        if host in self.disks:
            self.disks[host].on_broker_gone(has_crashed)
        self.kill(self.broker_hosts.pop(host), closes_port)
        if listener := self.listeners.pop(host, None):
            listener.reset_all()

    def stop_broker(self, host: str) -> None:
        """Shut the broker down cleanly, as on a signal."""
        broker = self.brokers[host]
        broker.stop_accepting()
        self.run_until(lambda: broker.is_drained(self.now))
        broker.close_all(self.now)
        self.run_until(lambda: broker.is_closed)
        self.kill_broker(host, has_crashed=False)

    def client(
        self, name: str, *brokers: str, spool: Spool | None = None, **settings: Any
    ) -> SimulatedClient:
        addresses = [(broker, DEFAULT_PORT) for broker in brokers]
        node = WindowedClient(
            ClientSettings(name=name, **settings),
            addresses,
            SOCKET_WINDOW,
            self.new_random(),
            self.log,
            spool,
        )
        self._clients += 1
        return SimulatedClient(self, node, (name, self._clients))

    @property
    def is_settled(self) -> bool:
        """Return whether the live brokers are one network or ring, and no update or copy is under way."""
        return all(each.cluster.is_whole(self.brokers) for each in self.brokers.values())

    def settle(self, within: float = 60.0) -> None:
        self.run_for(0)
        self.run_until(lambda: self.is_settled, within)

    def status(self, host: str) -> dict[str, Any]:
        return self.brokers[host].status(self.now)
