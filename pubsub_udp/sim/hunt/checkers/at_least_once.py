"""A group finishes every message at least once, or hears of a gap, while its workers fail and are killed."""

from functools import partial
from typing import Any, Final

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.client.message import Message
from pubsub_udp.matching.names import SHARE_PREFIX
from pubsub_udp.sim.hunt.checkers.loss import may_lose
from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.hunt.workload import DURATION, MessageName
from pubsub_udp.sim.workers import Worker
from pubsub_udp.wire.control import DELETE_DURABLE
from pubsub_udp.wire.handshake import ALL_CAPABILITIES

PATIENCE: Final = 60.0
REJECTED_SHARE: Final = 0.1
FORGOTTEN_SHARE: Final = 0.03


class AtLeastOnce(Checker):
    promise = "at least once"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        plan, overlay, _, _ = context
        random = self._random = overlay.new_random()
        ack, order = random.choice(["auto", "manual", "manual"]), random.choice([None, None, "topic"])
        self._options = GroupOptions("g", ack, order, random.choice([1, 5, 1000]), ack_timeout=2)
        is_durable = (plan.has_stores or plan.shape == "ring") and random.random() < 0.6
        self._keywords: dict[str, Any] = {"durable": "g"} if is_durable else {}
        self._brokers = [name for name in plan.brokers if overlay.capabilities[name] == ALL_CAPABILITIES]
        if plan.shape == "ring" and self._brokers != plan.brokers:
            self._brokers = []
        self._workers: list[Worker] = []
        self._finished: set[MessageName] = set()

    def before(self) -> None:
        overlay, random = self.context.overlay, self._random
        for _ in range(random.randint(1, 3) if self._brokers else 0):
            self._add_worker()
        overlay.run_until(lambda: all(each.is_answered for each in self._workers))
        for worker in self._workers[1:]:
            if random.random() < 0.5:
                overlay.at(overlay.now + random.uniform(1, DURATION), partial(self._replace, worker))

    def after(self) -> None:
        _, overlay, _, injector = self.context
        alive = [each for each in self._workers if overlay.is_alive(each.client.host)]
        end = overlay.now + PATIENCE
        while alive and overlay.now < end and self._missing():
            overlay.run_for(0.5)
            if may_lose(self.context) and any(each.gaps for each in self._workers):
                break
        for worker in alive:
            self.require(
                worker.subscribed.failure is None, f"a worker has failed: {worker.subscribed.failure}"
            )
        gaps, missing = [gap for each in self._workers for gap in each.gaps], self._missing() if alive else []
        # A plain group is answered on a failing disk, and then a restart may forget it.
        is_excused = gaps and (may_lose(self.context) or injector.has_lost_writes)
        self.require(not missing or is_excused, f"{self._options} lacks {missing}, and was told {gaps}")
        if alive:
            self._end_group(alive)

    def _end_group(self, alive: list[Worker]) -> None:
        """Let the workers leave and delete what is durable, so that the brokers' tables can end empty."""
        plan, overlay, workload, _ = self.context
        for worker in alive:
            worker.leave()
        end = overlay.now + 3 * plan.horizons.grace
        while overlay.now < end and not self._keywords and any(map(self._has_group, overlay.brokers)):
            overlay.run_for(2)
        for name in list(overlay.brokers) if self._keywords else ():
            admin = workload.untracked_client(f"admin at {name}", name)
            while any(row["name"] == "g" for row in overlay.status(name)["durable"]) and overlay.now < end:
                admin.outcome(admin.node.windowed("commands").command(DELETE_DURABLE, b"g", overlay.now))
                overlay.run_for(2)
            workload.clients.append(admin)

    def _has_group(self, broker: str) -> bool:
        status = self.context.overlay.status(broker)
        return "groups" in status or any(
            row["name"].startswith(SHARE_PREFIX) for row in status.get("durable", ())
        )

    def _add_worker(self) -> None:
        context, random = self.context, self._random
        client = context.workload.untracked_client(f"w{len(self._workers)}", random.choice(self._brokers))
        worker = Worker(
            context.overlay, client, "t/#", self._options, random.choice([0, 0.01, 0.1]), **self._keywords
        )
        worker.finish = self._finish
        self._workers.append(worker)

    def _replace(self, worker: Worker) -> None:
        self.context.injector.record(f"the worker {worker.client.host.address[0]} is killed")
        worker.kill()
        self._add_worker()

    def _finish(self, message: Message) -> bool:
        self.require(int(message.payload) == message.index, f"a worker got {message}")
        if self._options.ack == "manual":
            chance = self._random.random()
            if chance < FORGOTTEN_SHARE:
                return False
            if chance < FORGOTTEN_SHARE + REJECTED_SHARE:
                message.nak()
                return False
            message.ack()
        self._finished.add((message.publisher, message.topic, message.index))
        return True

    def _missing(self) -> list[MessageName]:
        workload = self.context.workload
        published = (
            (*stream, index) for stream, count in workload.published.items() for index in range(1, count + 1)
        )
        return [each for each in published if each not in self._finished and each not in workload.failed]
