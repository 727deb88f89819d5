"""A seed picks the order, the times and the lengths of the faults, and an injector carries them out."""

import math
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Final

from tools.broker_processes import LoggedProcess
from tools.prove_system.plan import GRACE, FaultKind

LENGTHS: Final = {"kill": (0, 10), "stop": (1, 10), "cut": (2, 15), "long cut": (GRACE + 5, GRACE + 20)}
CALM: Final = (10, 70)


@dataclass
class Fault:
    kind: FaultKind
    target: str
    start: float
    end: float = math.inf


class Injector:
    """It goes through its faults again and again, each time in another order."""

    def __init__(
        self, menu: Sequence[tuple[FaultKind, str]], processes: Mapping[str, LoggedProcess], random: Random
    ) -> None:
        self.faults: list[Fault] = []
        self._menu = menu
        self._processes = processes
        self._random = random
        self._steps = self._inject()
        self._due = 0.0

    @property
    def victim(self) -> str | None:
        return self.faults[-1].target if self.faults and self.faults[-1].end == math.inf else None

    def poll(self) -> None:
        if time.monotonic() >= self._due:
            pause = next(self._steps)
            self._due = time.monotonic() + pause

    def heal(self) -> None:
        """End the present fault, and inject no more."""
        if self.victim:
            next(self._steps)
        self._due = math.inf

    def _inject(self) -> Iterator[float]:
        while True:
            for kind, target in self._random.sample(self._menu, len(self._menu)):
                yield self._random.uniform(*CALM)
                self.faults.append(Fault(kind, target, time.monotonic()))
                with _failing(self._processes[target], kind):
                    yield self._random.uniform(*LENGTHS[kind])
                self.faults[-1].end = time.monotonic()


@contextmanager
def _failing(process: LoggedProcess, kind: FaultKind) -> Iterator[None]:
    """An exception leaves the fault in place, so that nothing is started while the tool ends."""
    if kind == "stop":
        process.process.send_signal(signal.SIGSTOP)
        yield
        process.process.send_signal(signal.SIGCONT)
        return
    process.kill()
    if kind == "kill":
        yield
    else:
        # A cut is silent. Without a socket in the relay's place, the system would report a closed port.
        with socket.socket(type=socket.SOCK_DGRAM) as black_hole:
            host, _, port = process.address.partition(":")
            black_hole.bind((host, int(port)))
            yield
    process.start()
