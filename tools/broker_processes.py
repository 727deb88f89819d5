"""The tools that kill, restart, strain or time brokers run them as child processes on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Final

import click

from pubsub_udp import blocking

PATIENCE: Final = 120
ANY_PORT: Final = "127.0.0.1:0"
MIB: Final = 1 << 20


class LoggedProcess:
    """A child that can be started again after a kill. Its log is in `folder` under its name."""

    def __init__(
        self, name: str, folder: Path, address: str = ANY_PORT, environment: Mapping[str, str] = {}
    ) -> None:
        self.name = name
        self.address = address
        self.log = folder / f"{name}.log"
        self.process: subprocess.Popen[bytes]
        self._environment = {**os.environ, **environment}
        self._log_start = 0
        self.start()

    @property
    def command(self) -> list[str]:
        raise NotImplementedError

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            # It runs in its own session, so that Ctrl-C reaches only the tool, which then ends it.
            self.process = subprocess.Popen(
                self.command, stderr=log, env=self._environment, start_new_session=True
            )

    def await_ready(self) -> None:
        for _ in patiently(f"{self.name} to listen"):
            has_ended = self.process.poll() is not None
            said = self.log.read_bytes()[self._log_start :].decode(errors="replace")
            address, newline, _ = said.partition("listening on ")[2].partition("\n")
            if newline:
                self.address = address
                return
            if has_ended:
                raise click.ClickException(f"{self.name} did not start: {said.strip()}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class BrokerProcess(LoggedProcess):
    """The broker's store, if it has one, is in `folder` under its name."""

    def __init__(
        self,
        name: str,
        folder: Path,
        has_store: bool,
        flags: Sequence[str] = (),
        address: str = ANY_PORT,
        environment: Mapping[str, str] = {},
        key_file: Path | None = None,
    ) -> None:
        self._key_file = key_file
        self._flags = [*flags, *([f"--store={folder / name}"] if has_store else [])]
        self._flags += [f"--key-file={key_file}"] if key_file else []
        super().__init__(name, folder, address, environment)

    @property
    def command(self) -> list[str]:
        own = [f"--name={self.name}", f"--listen={self.address}"]
        return [sys.executable, "-m", "pubsub_udp", "broker", *own, *self._flags]

    def status(self) -> dict[str, Any]:
        with blocking.connect(self.address, timeout=PATIENCE, key_file=self._key_file) as client:
            return client.status()


@contextmanager
def lone_broker(folder: Path, has_store: bool = True, flags: Sequence[str] = ()) -> Iterator[BrokerProcess]:
    broker = BrokerProcess("broker", folder, has_store, flags)
    try:
        broker.await_ready()
        yield broker
    finally:
        broker.kill()


@contextmanager
def ring(
    size: int, folder: Path, has_stores: bool, copies: int = 3, first_port: int = 0
) -> Iterator[list[BrokerProcess]]:
    members: list[BrokerProcess] = []
    with ExitStack() as stack:
        for number in range(size):
            flags = ["--routing=ring", f"--copies={copies}", *(f"--peer={m.address}" for m in members[:1])]
            address = f"127.0.0.1:{first_port + number}" if first_port else ANY_PORT
            members.append(BrokerProcess(f"b{number + 1}", folder, has_stores, flags, address))
            stack.callback(members[-1].kill)
            members[-1].await_ready()
        await_whole(members)
        yield members


def await_whole(members: Sequence[BrokerProcess]) -> None:
    """Wait until these brokers are the ring, and every topic has all its copies."""
    names = sorted(member.name for member in members)
    for _ in patiently(f"the ring of {', '.join(names)}"):
        views = (member.status()["ring"] for member in members)
        if all(view["members"] == names and view["restored"] and not view["problem"] for view in views):
            return


def memory_of(pid: int, figure: str = "VmHWM") -> float:
    """Return a figure of the process's memory in MiB. VmHWM is the peak of what was resident."""
    line = next(
        each for each in Path(f"/proc/{pid}/status").read_text().splitlines() if each.startswith(figure)
    )
    return int(line.split()[1]) / 1024


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise click.ClickException(complaint)


@contextmanager
def broker_with(config: str = "", has_store: bool = False) -> Iterator[BrokerProcess]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "broker.toml").write_text(config)
        with lone_broker(Path(folder), has_store, [f"--config={folder}/broker.toml"]) as broker:
            yield broker


def clean_up_on_signals() -> None:
    """Make a signal unwind the stack, or the brokers would outlive the tool."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a shell's background job
        signal.signal(signal.SIGINT, signal.default_int_handler)


def patiently(what: str) -> Iterator[None]:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)
    raise click.ClickException(f"gave up waiting for {what}")
