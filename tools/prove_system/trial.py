"""A trial takes deployed systems through their faults, samples their memory, and lets them settle."""

import time
from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import Final

import click

from tools.broker_processes import memory_of, patiently, require
from tools.prove_system import memory
from tools.prove_system.accounting import Accounting
from tools.prove_system.deployment import Deployment
from tools.prove_system.faults import Fault, Injector

TICK: Final = 0.5
SAMPLE_INTERVAL: Final = 5
SETTLING_TIME: Final = 180


class Trial:
    def __init__(self, deployment: Deployment, seed: int) -> None:
        self.deployment = deployment
        self.system = deployment.system
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.injectors = [
            Injector(menu, deployment.processes, Random(f"{seed} {self.system.name} {number}"))
            for number, menu in enumerate(self.system.faults)
        ]

    @property
    def faults(self) -> list[Fault]:
        return [fault for injector in self.injectors for fault in injector.faults]

    def await_clients(self) -> None:
        for _ in patiently(f"the clients of {self.system.name}"):
            self.require_alive()
            journals = self.deployment.journals()
            if all(any(event.kind == "ready" for event in events) for events in journals.values()):
                break
        for client in self.system.clients:
            if (form := journals[client.name][0].text) != client.form:
                click.echo(f"{client.name} runs the {form} form, though it should run the {client.form} one")

    def require_alive(self) -> None:
        victims = {injector.victim for injector in self.injectors}
        for name, each in self.deployment.processes.items():
            if name not in victims and each.process.poll() is not None:
                require(False, f"{name} ended by itself:\n{each.log.read_text()[-3000:]}")

    def sample_memory(self) -> None:
        for name in self.system.survivors:
            self.samples[name].append(memory_of(self.deployment.processes[name].process.pid, memory.FIGURE))

    def settle(self, deadline: float) -> tuple[Accounting, list[str]]:
        """Wait until nothing is unconfirmed or missing, and return the accounting and the complaints."""
        while True:
            self.require_alive()
            journals = self.deployment.journals()
            accounting = Accounting(self.system, journals, self.faults)
            unfinished = [
                f"{name} did not finish publishing"
                for name, events in journals.items()
                if not any(each.kind == "finished" and each.run == events[-1].run for each in events)
            ]
            is_waiting = unfinished or any(each.counts["lost"] for each in accounting.accounts.values())
            if not is_waiting or time.monotonic() > deadline:
                return accounting, unfinished + accounting.complaints + self._tracebacks()
            time.sleep(15)

    def _tracebacks(self) -> list[str]:
        processes = self.deployment.processes.values()
        return [
            f"{each.name} logged a traceback" for each in processes if b"Traceback" in each.log.read_bytes()
        ]


def run(trials: Sequence[Trial], seconds: float) -> None:
    """Have the clients publish for so long, with faults throughout, and then heal all."""
    for trial in trials:
        (trial.deployment.folder / "begin").touch()
    start = next_sample = time.monotonic()
    next_report = start + 60
    while (now := time.monotonic()) < start + seconds:
        for trial in trials:
            trial.require_alive()
            for injector in trial.injectors:
                injector.poll()
            if now >= next_sample:
                trial.sample_memory()
        if now >= next_sample:
            next_sample += SAMPLE_INTERVAL
        if now >= next_report:
            next_report += 60
            faults = sum(len(each.faults) for each in trials)
            resident = sum(samples[-1] for each in trials for samples in each.samples.values())
            click.echo(
                f"minute {(now - start) / 60:.0f}: {faults} faults; the survivors hold {resident:.1f} MiB"
            )
        time.sleep(TICK)
    for trial in trials:
        for injector in trial.injectors:
            injector.heal()
        (trial.deployment.folder / "end").touch()
