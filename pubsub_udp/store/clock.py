"""Retention counts by the store's own clock, which counts only time that has certainly passed.

Within one boot of the machine it follows the monotonic clock, also while the broker is stopped. From the last
commit of one boot to the broker's start in the next, it stands still. The wall clock is no evidence there,
since a gateway may boot with any date. So no step of the wall clock can delete a message early.

A message's time and its time to live need the best estimate instead. For those the store remembers how its
clock stood to the wall clock at the end of each boot.
"""

from typing import Final, NamedTuple

from pubsub_udp.store.machine import Machine

REMEMBERED_BOOTS: Final = 1000
# The clock is saved this often, so that time counts although nothing else is written.
SAVE_INTERVAL: Final = 3600.0
NOTICEABLE_STEP: Final = 1.0


class Reading(NamedTuple):
    """This records how the clocks stood at a commit."""

    boot: int  # how many boots the store has seen
    boot_id: str
    stored: float
    monotonic: float
    wall: float


class StoreClock:
    def __init__(self, machine: Machine, last: Reading, wall_offsets: list[float], floor: float) -> None:
        """Go on from the `last` reading. Times before `floor` were taken from the wall clock by version 1."""
        self._system, self._boot_id = machine.clock, machine.boot_id
        self._floor = floor
        self._last = last
        self._previous_boot = last.boot
        now = self._system.monotonic()
        if last.boot_id and machine.boot_id == last.boot_id and now >= last.monotonic:
            self.boot, self._offset = last.boot, last.stored - last.monotonic
        else:
            self.boot, self._offset = last.boot + 1, last.stored - now
            wall_offsets = [*wall_offsets[1 - REMEMBERED_BOOTS :], last.wall - last.stored]
        self.wall_offsets = wall_offsets  # of the earlier boots, the latest last

    @property
    def needs_saving(self) -> bool:
        """Return whether the last saved reading is old, or the wall clock has been set since."""
        now, last = self.reading(), self._last
        passed = now.stored - last.stored
        return passed > SAVE_INTERVAL or abs(now.wall - last.wall - passed) > NOTICEABLE_STEP

    def reading(self) -> Reading:
        now = self._system.monotonic()
        return Reading(self.boot, self._boot_id, now + self._offset, now, self._system.time())

    def on_saved(self, reading: Reading) -> None:
        self._last = reading

    def to_stored(self, monotonic: float) -> float:
        return monotonic + self._offset

    def to_monotonic(self, stored: float) -> float:
        """Return the latest moment at which something with this stored time can have happened."""
        return min(max(stored, self._floor) - self._offset, self._system.monotonic())

    def downtime(self, stored: float, boot: int | None = None) -> float:
        """Return how much earlier than `to_monotonic` the wall clock says that it happened.

        `boot` is the one in which the time was stored. The default is that of the broker's previous run.
        """
        boots_ago = self.boot - (self._previous_boot if boot is None else boot)
        if boots_ago <= 0 or not self.wall_offsets:
            return 0.0
        wall = stored + self.wall_offsets[-min(boots_ago, len(self.wall_offsets))]
        certain_age = self._system.monotonic() - self.to_monotonic(stored)
        return max(0.0, self._system.time() - wall - certain_age)
