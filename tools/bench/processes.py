"""Child processes run on this host or in a network namespace. Each ends with its `with` block."""

import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import click

from tools.bench.job import PATIENCE

ROOT = Path(__file__).parents[2]

Item = TypeVar("Item")
Result = TypeVar("Result")


class Host(NamedTuple):
    address: str = "127.0.0.1"
    namespace: str | None = None

    def wrap(self, command: Sequence[str]) -> list[str]:
        return (
            [find_program("ip"), "netns", "exec", self.namespace, *command] if self.namespace else [*command]
        )


def find_program(name: str) -> str:
    found = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if found is None:
        raise click.ClickException(f"{name} is missing; `make bench` installs it")
    return found


class Child:
    running: ClassVar[set["Child"]] = set()

    def __init__(self, host: Host, command: Sequence[str], environment: Mapping[str, str] = {}) -> None:
        self._title = " ".join(command)
        self._process = subprocess.Popen(
            host.wrap(command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=ROOT,
            env=os.environ | dict(environment),
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.running.add(self)
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._said: list[str] = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.running.discard(self)
        self.kill()
        self._reader.join()
        self._process.__exit__(None, None, None)

    def kill(self) -> None:
        self._process.kill()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def stop(self, by: int) -> None:
        """Send the signal, and wait until the process has ended."""
        self.send_signal(by)
        self._process.wait(PATIENCE)

    def cue(self, start: float) -> None:
        with suppress(BrokenPipeError):  # The wait for its next report tells why it has ended.
            os.write(self._process.stdin.fileno(), f"{start}\n".encode())

    def check(self) -> None:
        """Raise if the process has crashed, so that it does not pass for a slow one."""
        if self._process.poll():
            self.await_line("\0")  # This raises, with the process's last output.

    def await_line(self, text: str, within: float = PATIENCE) -> str:
        try:
            while (line := self._lines.get(timeout=within)) is not None:
                if text in line:
                    return line
                self._said.append(line)
        except queue.Empty:
            raise TimeoutError(f"{self._title} did not say {text!r} within {within:g} s") from None
        raise click.ClickException(f"{self._title} ended early:\n{''.join(self._said[-30:])}")

    def next_report(self, within: float = PATIENCE) -> dict[str, Any]:
        return json.loads(self.await_line('{"event"', within))

    def progress(self) -> dict[str, Any]:
        self.send_signal(signal.SIGUSR1)
        return self.next_report()

    def last_report(self, within: float) -> dict[str, Any]:
        """Return the report that it is done, or else how far it has come by then."""
        try:
            return self.next_report(max(0.0, within))
        except TimeoutError:
            return self.progress()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._lines.put(line)
        self._lines.put(None)


def all_at_once(function: Callable[[Item], Result], items: Sequence[Item]) -> dict[Item, Result]:
    with ThreadPoolExecutor(len(items)) as pool:
        try:
            return dict(zip(items, pool.map(function, items), strict=True))
        except BaseException:
            for child in list(Child.running):  # Otherwise Ctrl-C would wait for the whole run.
                child.kill()
            raise
