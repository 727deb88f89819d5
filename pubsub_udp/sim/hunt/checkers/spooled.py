"""A spool's messages arrive once, in order and with their times, while it is killed, rebooted and cut off."""

import shutil
import weakref
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Final

from pubsub_udp.errors import SpoolFull
from pubsub_udp.sim.applications import Reader, SimulatedClient
from pubsub_udp.sim.hunt.checkers.loss import may_lose
from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.hunt.workload import DURATION
from pubsub_udp.sim.sensors import Sensor
from pubsub_udp.sim.volume import DATE
from pubsub_udp.wire.control import DELETE_DURABLE

NAME: Final = "sensor"
TOPIC: Final = "spooled"
PATIENCE: Final = 60.0
DELIVERY_TIME: Final = 15.0
SMALL_SPOOL: Final = 4000
CLOCK_ERRORS: Final = (0, 0, -DATE, 400 * 86400)
TIME_TOLERANCE: Final = 5.0  # The broker's time may have waited for resends on its way.


class Spooled(Checker):
    promise = "spooled"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        plan, overlay, workload, _ = context
        random = self._random = overlay.new_random()
        folder = mkdtemp(prefix="pubsub-udp-")
        self._remove_folder = weakref.finalize(self, shutil.rmtree, folder)
        connect = partial(workload.untracked_client, NAME, random.choice(plan.brokers))
        self._sensor = Sensor(overlay, Path(folder), connect, size=random.choice([SMALL_SPOOL, 1e6]))
        self._published_at: list[float] = []
        self._readers: list[Reader] = []
        self._clients: list[SimulatedClient] = []

    def before(self) -> None:
        plan, overlay, workload, _ = self.context
        random = self._random
        kinds: list[dict[str, Any]] = (
            [{}, {"durable": NAME}] if plan.has_stores or plan.shape == "ring" else [{}]
        )
        for number, options in enumerate(kinds):
            client = workload.untracked_client(f"archive{number}", random.choice(plan.brokers))
            self._readers.append(client.subscribe(TOPIC, **options))
            self._clients.append(client)
        self._sensor.start()
        for action, times in ((self._publish, 25), (self._restart, random.randint(1, 4)), (self._cut, 2)):
            for _ in range(times):
                overlay.at(overlay.now + random.uniform(0, DURATION), action)

    def after(self) -> None:
        _, overlay, workload, _ = self.context
        sensor = self._sensor
        overlay.run_until(lambda: not sensor.publisher.spooled or sensor.client.node.failure, PATIENCE)
        self.require(not sensor.client.node.failure, f"the sensor has stopped: {sensor.client.node.failure}")
        end = overlay.now + DELIVERY_TIME
        while overlay.now < end and any(map(self._unreported, self._readers)):
            overlay.run_for(0.25)
        for reader in self._readers:
            self._check(reader)
            reader.appetite = 0
        if len(self._readers) > 1:  # Other brokers would keep routing to the durable subscription.
            client = self._clients[1]
            client.outcome(client.unsubscribe(self._readers[1]))
            client.outcome(
                client.node.windowed("durable").command(DELETE_DURABLE, NAME.encode(), overlay.now)
            )
        sensor.stop()
        self._remove_folder()
        workload.clients += self._clients

    def _publish(self) -> None:
        count, size = self._random.choice([(1, 0), (1, 0), (8, 0), (8, 200)])
        for _ in range(count):
            try:
                if self._sensor.publish(TOPIC, (b"%d" % len(self._published_at)).ljust(size)):
                    self._published_at.append(self.context.overlay.now)
            except SpoolFull:  # All that it holds may be on its way.
                self.require(self._sensor.options.size == SMALL_SPOOL, "a large spool is full")

    def _restart(self) -> None:
        if self._random.random() < 0.5:
            self._sensor.kill()
            self.context.injector.record("the sensor is killed")
        else:
            self._sensor.reboot(self._random.choice(CLOCK_ERRORS))
            self.context.injector.record(
                f"the sensor reboots, with a clock {self._sensor.clock_error:+g} s off"
            )
        self._sensor.start()

    def _cut(self) -> None:
        """Cut the sensor off, or only the way back, which loses confirmations."""

        def set_cut(is_cut: bool) -> None:
            for way in ways:
                overlay.link(*way).cut = is_cut

        plan, overlay, _, injector = self.context
        ways = [(broker, NAME) for broker in plan.brokers]
        ways += [way[::-1] for way in ways] if self._random.random() < 0.5 else []
        length = self._random.choice([0.3, 1.5, 5])
        injector.record(f"for {length} s, cut {', '.join(map('>'.join, ways))}")
        set_cut(True)
        overlay.at(overlay.now + length, partial(set_cut, False))

    def _unreported(self, reader: Reader) -> int:
        """Return how many more messages the reader lacks than its gaps stand for."""
        if any(gap.count is None for gap in reader.gaps):
            return 0
        return max(0, len(self._published_at) - len({each.id for each in reader.messages}) - reader.missed)

    def _check(self, reader: Reader) -> None:
        injector = self.context.injector
        first = {message.id: message for message in reversed(reader.messages)}
        numbers = [int(each.payload) for each in reader.messages if first[each.id] is each]
        got = f"a reader got {[int(each.payload) for each in reader.messages]} of {len(self._published_at)}"
        violation = f"{got}, and was told {reader.gaps}"
        self.require(numbers == sorted(set(numbers)), violation)
        self.require(len(numbers) == len(reader.messages) or injector.has_corrupted, violation)
        self.require(not self._unreported(reader), violation)
        dropped = sum(gap.count or 0 for gap in reader.gaps if gap.reason == "dropped from spool")
        self.require(not dropped or self._sensor.options.size == SMALL_SPOOL, violation)
        is_exact = len(numbers) + dropped == len(self._published_at)
        self.require(is_exact or may_lose(self.context), violation)
        # A broker that has rebooted dates what it has stored by its own wall clock, which scenarios set.
        for message in () if injector.has_crashed else reader.messages:
            error = message.time - self._published_at[int(message.payload)]
            self.require(
                message.time_uncertain or abs(error) < TIME_TOLERANCE, f"{message} is {error:+.1f} s off"
            )
            self.require(not message.time_uncertain or self._sensor.boots, f"{message} is of the only boot")
