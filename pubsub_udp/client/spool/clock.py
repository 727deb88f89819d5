"""Keeps the record of the present boot, asks the broker for the time, and dates earlier boots by it."""

from collections.abc import Callable
from math import inf
from typing import Final

from pubsub_udp.client.requests import Members, Requests
from pubsub_udp.client.spool.boots import EARLIEST, Boot, Shift, present_boot, shifts_to
from pubsub_udp.client.spool.storage import SpoolContents, SpoolStorage
from pubsub_udp.wire.control import READY, WITH_TIME, Code, Command, Outcome

CHECK_INTERVAL: Final = 3600.0  # A monotonic clock drifts, so the broker is asked again after so long.
NOTICEABLE_STEP: Final = 1.0
IDLE_BOOTS_KEPT: Final = 100  # A boot without messages is kept for what it shows about the machine's clock.
LATEST: Final = 1e11


class SpoolClock:
    def __init__(
        self,
        storage: SpoolStorage,
        contents: SpoolContents,
        boot_id: str,
        wall_clock: Callable[[], float],
        now: float,
    ) -> None:
        self.on_dated: Callable[[], None] = lambda: None
        self._storage = storage
        self._wall_clock = wall_clock
        boots = _boots_of(contents)
        self.boot = present_boot(boots[-1] if boots else None, boot_id, now, wall_clock())
        used = {stream.boot for stream in contents.streams if stream.count}
        unwanted = {each.number for each in boots[:-IDLE_BOOTS_KEPT]} - used
        for number in unwanted:
            storage.forget_boot(number)
        self._earlier = [each for each in boots if each is not self.boot and each.number not in unwanted]
        self.shifts = {self.boot.number: Shift(0.0, False)}  # Earlier boots are missing until they are dated.
        self._ask_at = self.boot.checked_at + CHECK_INTERVAL
        if self.boot.broker_offset is None:
            self._ask_at = -inf
        else:
            self.shifts |= shifts_to(self.boot, self._earlier)
        self._asked_at = 0.0
        self.note_wall_clock(now)
        self.save(now)

    def poll(self, requests: Requests, now: float) -> None:
        def ask(request: int, now: float) -> Command:
            self._asked_at = now
            return Command(request, READY, WITH_TIME)

        self.note_wall_clock(now)
        if now >= self._ask_at:
            self._ask_at = inf
            requests.submit(ask, Members.ANY, now, self._on_answer)

    def note_wall_clock(self, now: float) -> None:
        """Record it if the wall clock has been set, unless that was to a date that cannot be right."""
        wall = self._wall_clock()
        if abs(wall - now - self.boot.wall_offset) > NOTICEABLE_STEP and wall >= self.boot.floor:
            self.boot.wall_offset = wall - now
            self.save(now)

    def save(self, now: float) -> None:
        self.boot.seen = max(self.boot.seen, now)
        self._storage.save_boot(self.boot)

    def _on_answer(self, outcome: Outcome, now: float) -> None:
        self._ask_at = now + CHECK_INTERVAL
        if (time := _time_in(outcome)) is not None:
            # The broker read its clock between the question and the answer. A right clock knows best when.
            lowest, highest, own = time - now, time - self._asked_at, self.boot.wall_offset
            self.boot.broker_offset = own if lowest <= own <= highest else (lowest + highest) / 2
            self.boot.checked_at = now
            self.save(now)
        # A boot keeps its first shift, so that the times of its messages never fall.
        self.shifts = shifts_to(self.boot, self._earlier) | self.shifts
        self.on_dated()


def _time_in(outcome: Outcome) -> float | None:
    """Return the broker's time. An earlier release tells none, and a gateway's own clock may be unset."""
    try:
        time = float(outcome.body)
    except ValueError:
        return None
    return time if outcome.code == Code.OK and EARLIEST <= time < LATEST else None


def _boots_of(contents: SpoolContents) -> list[Boot]:
    """Return the boots, each covering its messages. One whose record is damaged gets an unset clock."""
    boots = {each.number: each for each in contents.boots}
    for stream in contents.streams:
        if stream.count:
            unknown = Boot(stream.boot, "", stream.first_time, stream.last_time, 0.0, 0.0)
            boot = boots.setdefault(stream.boot, unknown)
            boot.seen = max(boot.seen, stream.last_time)
    return [boots[number] for number in sorted(boots)]
