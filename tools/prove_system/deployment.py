"""A deployment is one system's processes on loopback."""

import io
import socket
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from typing import Final

from pubsub_udp import compiled
from pubsub_udp.runtime.key_files import new_key, write_key
from tools.bench.processes import ROOT
from tools.broker_processes import BrokerProcess, LoggedProcess, await_whole, patiently, require
from tools.prove_system.journal import Event, read_journal
from tools.prove_system.plan import GRACE, Broker, Form, System

RELEASE: Final = "e1c78d8"
# The visitors' streams are remembered for hours. This limit lets that table fill in the first minutes.
CONFIG: Final = f"grace = {GRACE}\nmax_streams = 200\n"


class ModuleProcess(LoggedProcess):
    def __init__(
        self, name: str, folder: Path, arguments: Sequence[str], address: str, environment: Mapping[str, str]
    ) -> None:
        self._arguments = arguments
        super().__init__(name, folder, address, environment)

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", *self._arguments]


def environments_in(folder: Path) -> dict[Form, dict[str, str]]:
    """Take the first release from git, and return the environment that selects each form of the code."""
    command = ["git", "archive", "--format=zip", RELEASE, "pubsub_udp"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    require(not archive.returncode, f"it needs commit {RELEASE}: {archive.stderr.decode()}")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder / "released")
    common = {"PYTHONSAFEPATH": "1", "PYTHONPATH": str(ROOT), compiled.FORM_VARIABLE: ""}
    return {
        "compiled": common,
        "plain": common | {compiled.FORM_VARIABLE: compiled.PLAIN},
        "released": common | {"PYTHONPATH": f"{folder / 'released'}:{ROOT}"},
    }


def free_addresses() -> Iterator[str]:
    """Yield ports below those that the system picks, so that no socket gets one while its owner is dead."""
    lowest_picked = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in range(Random().randrange(lowest_picked // 2, lowest_picked * 9 // 10), lowest_picked):
        with suppress(OSError):
            with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket() as tcp:
                udp.bind(("127.0.0.1", port))
                tcp.bind(("127.0.0.1", port))
            yield f"127.0.0.1:{port}"


class Deployment:
    """Every process that it starts is killed when `stack` is closed."""

    def __init__(
        self,
        system: System,
        folder: Path,
        stack: ExitStack,
        environments: Mapping[Form, Mapping[str, str]],
        addresses: Iterator[str],
    ) -> None:
        self.system = system
        self.folder = folder
        self.processes: dict[str, LoggedProcess] = {}
        self._stack = stack
        self._environments = environments
        self._addresses = {each.name: next(addresses) for each in system.brokers}
        self._addresses |= {each.name: next(addresses) for each in system.links}
        self._mqtt_addresses = {each.name: next(addresses) for each in system.brokers if each.has_mqtt}
        self._key_file = folder / "all.key" if system.has_keys else None
        folder.mkdir()
        (folder / "broker.toml").write_text(CONFIG)
        if self._key_file:
            key = new_key("all", publish=("#",), subscribe=("#",), admin=True, peer=True)
            write_key(self._key_file, key)

    def start_network(self, seed: int) -> None:
        for link in self.system.links:
            address, target = self._addresses[link.name], self._addresses[link.broker]
            arguments = ["pubsub_udp", "relay", address, target, *link.flags, f"--seed={seed}"]
            self._add(
                ModuleProcess(link.name, self.folder, arguments, address, self._environments["compiled"])
            )
        brokers = [self._start_broker(each) for each in self.system.brokers]
        if self.system.routing == "ring":
            await_whole(brokers)
            return
        link_count = sum(len(each.peers) for each in self.system.brokers)
        for _ in patiently(f"the links of {self.system.name}"):
            if sum(peer["up"] for each in brokers for peer in each.status()["peers"]) == 2 * link_count:
                return

    def start_clients(self) -> None:
        for client in self.system.clients:
            address = (self._mqtt_addresses if client.api == "mqtt" else self._addresses)[client.at]
            arguments = ["tools.prove_system.client_main", self.system.name, client.name, address]
            arguments += [str(path) for path in (self.folder, self._key_file) if path]
            self._add(ModuleProcess(client.name, self.folder, arguments, "", self._environments[client.form]))

    def journals(self) -> dict[str, list[Event]]:
        paths = {each.name: self.folder / f"{each.name}.journal" for each in self.system.clients}
        return {name: list(read_journal(path)) for name, path in paths.items()}

    def _start_broker(self, broker: Broker) -> BrokerProcess:
        flags = [f"--routing={self.system.routing}", f"--config={self.folder}/broker.toml", *broker.flags]
        flags += [f"--peer={self._addresses[name]}" for name in broker.peers]
        flags += [f"--mqtt={self._mqtt_addresses[broker.name]}"] if broker.has_mqtt else []
        address, environment = self._addresses[broker.name], self._environments[broker.form]
        process = BrokerProcess(
            broker.name, self.folder, self.system.has_stores, flags, address, environment, self._key_file
        )
        self._add(process)
        process.await_ready()
        return process

    def _add(self, process: LoggedProcess) -> None:
        self._stack.callback(process.kill)
        self.processes[process.name] = process
