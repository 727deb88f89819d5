"""What all parts of the MQTT front end share: the core, the figures, and the list of who has to be polled."""

from collections import Counter
from itertools import count
from typing import Final, Protocol

from sortedcontainers import SortedDict  # type: ignore[import-untyped]

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.transport.node import NEVER

RETRY_INTERVAL: Final = 0.1


class Task(Protocol):
    def poll(self, now: float) -> None: ...


class Scheduler:
    """Polls only the tasks that have work or a timer that is due, so an idle connection costs no time."""

    def __init__(self) -> None:
        self.due: dict[Task, None] = {}
        self.deadline = NEVER  # No timer is due before this.
        self._timers = SortedDict()
        self._keys: dict[Task, tuple[float, int]] = {}
        self._order = count()

    def wake(self, task: Task) -> None:
        self.due[task] = None

    def wake_at(self, task: Task, time: float) -> None:
        """Poll the task by this time. An earlier timer stays, and the task then asks again."""
        key = self._keys.get(task)
        if time < (key[0] if key else NEVER):
            self.cancel_timer(task)
            key = self._keys[task] = time, next(self._order)
            self._timers[key], self.deadline = task, min(time, self.deadline)

    def cancel_timer(self, task: Task) -> None:
        if key := self._keys.pop(task, None):
            del self._timers[key]

    def run(self, now: float) -> None:
        while self.deadline <= now:
            self.deadline = self._timers.peekitem(0)[0][0] if self._timers else NEVER
            if self.deadline <= now:
                task = self._timers.popitem(0)[1]
                del self._keys[task]
                self.wake(task)
        due, self.due = self.due, {}
        for task in due:
            task.poll(now)


class MqttContext:
    def __init__(self, core: BrokerCore) -> None:
        self.core = core
        self.settings = core.context.settings
        self.scheduler = Scheduler()
        self.input_bytes = 0  # All connections together hold so many that are not yet parsed.
        self.output_bytes = 0
        self.received = 0  # These four count messages, or gaps, since the broker started.
        self.sent = 0
        self.refused = 0
        self.gaps = 0
        self.closed: Counter[str] = Counter()  # connections, by reason
