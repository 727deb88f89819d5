"""A bridge is an edge broker and a hub broker, each with a store, that carry MQTT messages across a link.

The edge calls the hub. The clients of both are paho at QoS 1, on their broker's own host.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from tools.bench.processes import Child, Host, find_program
from tools.bench.runs import MOSQUITTO, Service
from tools.bench.systems import mosquitto, ours

OUR_BRIDGE, METERED_BRIDGE, MOSQUITTO_BRIDGE = "our bridge", "metered bridge", "Mosquitto bridge"
LINKING: Final = 8.0  # A bridge gets this long to link, since its clients cannot see when it has.
# Each broker has a namespace to itself, so the ports can be fixed.
CLIENT_PORT: Final = 1883
LINK_PORT: Final = 1884
# Mosquitto saves after every change, which is its most durable setting. By default it saves every half hour.
# Started by root, it would become a user who cannot write to the folder.
PERSISTENCE: Final = """persistence true
persistence_location {folder}/
autosave_on_changes true
autosave_interval 1
user root
"""
# It calls again after a second, as ours does, and sends nothing but the readings.
BRIDGE: Final = """connection hub
address {hub}:{port}
topic bench/# out 1
cleansession false
notifications false
restart_timeout 1
"""


def our_command(host: str, hub: str | None, folder: Path, link: str = "default") -> list[str]:
    role = ["--name=edge", f"--peer={hub}:{LINK_PORT}", f"--link={link}"] if hub else ["--name=hub"]
    listeners = [f"--listen={host}:{LINK_PORT}", f"--mqtt=127.0.0.1:{CLIENT_PORT}", "--open"]
    return [sys.executable, "-m", "pubsub_udp", "broker", f"--store={folder / 'store'}", *listeners, *role]


def mosquitto_command(host: str, hub: str | None, folder: Path) -> list[str]:
    role = BRIDGE.format(hub=hub, port=LINK_PORT) if hub else f"listener {LINK_PORT} {host}\n"
    common = f"listener {CLIENT_PORT} 127.0.0.1\n{mosquitto.CONFIG}{PERSISTENCE.format(folder=folder)}"
    (folder / "mosquitto.conf").write_text(common + role)
    return [find_program("mosquitto"), "-c", str(folder / "mosquitto.conf")]


class Program(NamedTuple):
    command: Callable[[str, str | None, Path], list[str]]  # from its address, its hub's, and its folder
    ready: str  # what it says when it listens


BRIDGES: Final = {
    OUR_BRIDGE: Program(our_command, ours.READY),
    METERED_BRIDGE: Program(partial(our_command, link="metered"), ours.READY),
    MOSQUITTO_BRIDGE: Program(mosquitto_command, mosquitto.READY),
}


class StoredBroker:
    """This is one end of a bridge, which can be started again on the same store."""

    process: Child

    def __init__(
        self, program: Program, host: Host, hub: Host | None, clients: Mapping[str, str], stack: ExitStack
    ) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._command = program.command(host.address, hub.address if hub else None, folder)
        self._program, self._host, self._stack = program, host, stack
        self.service = Service(MOSQUITTO, Host("127.0.0.1", host.namespace), CLIENT_PORT, {**clients}, None)

    def start(self) -> None:
        self.process = self._stack.enter_context(Child(self._host, self._command))
        self.process.await_line(self._program.ready)


@contextmanager
def bridged(
    system: str, near: Host, far: Host, clients: Mapping[str, str] = {}
) -> Iterator[tuple[StoredBroker, StoredBroker]]:
    """Yield the edge, which is on the `near` host, and the hub. `clients` is their clients' environment."""
    with ExitStack() as stack:
        hub = StoredBroker(BRIDGES[system], far, None, clients, stack)
        edge = StoredBroker(BRIDGES[system], near, far, clients, stack)
        hub.start()
        edge.start()
        yield edge, hub
