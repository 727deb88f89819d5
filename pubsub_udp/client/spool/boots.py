"""Works out how old a spooled message is, when the machine may have rebooted and its wall clock be wrong.

A message bears the monotonic time of its boot, so within one boot its age is exact. For each boot the spool
keeps *offsets*: what the machine's wall clock, and a broker's, read at that boot's monotonic zero. The
difference of two boots' offsets turns the times of one into those of the other.

A broker's offset is believed. The machine's own is believed unless there is evidence against it: it is
impossible, or a neighbouring boot that met a broker shows that this machine starts with a wrong clock which
looks right. A board without a battery does that when it goes on from the time of its last shutdown.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec import Struct

EARLIEST: Final = 1_735_689_600.0  # No right clock shows a date before 2025.
TOLERANCE: Final = 30.0  # A clock that is off by less counts as right.
# A guess goes back no further than this, or a broker's retention could delete the message as it arrives.
LONGEST_GUESS: Final = 14 * 86400.0


class Boot(Struct):
    number: int
    id: str  # the kernel's; without one, each opening counts as a boot
    started: float  # These two are the first and the last monotonic time at which the spool was open.
    seen: float
    first_offset: float  # These two are of the machine's wall clock.
    wall_offset: float
    floor: float = EARLIEST  # This date had certainly passed before the boot.
    is_suspect: bool = False  # The last boot that met a broker had a wrong clock that looked right.
    broker_offset: float | None = None
    checked_at: float = 0.0  # when a broker last told the time

    @property
    def is_plausible(self) -> bool:
        return self.wall_offset + self.started >= self.floor - TOLERANCE

    @property
    def was_set(self) -> bool:
        return abs(self.wall_offset - self.first_offset) > TOLERANCE

    @property
    def began_wrong(self) -> bool:
        return self.broker_offset is not None and abs(self.first_offset - self.broker_offset) > TOLERANCE

    @property
    def offset(self) -> float:
        return self.wall_offset if self.broker_offset is None else self.broker_offset

    def may_continue(self, earlier: "Boot") -> bool:
        """Return whether its clock began where the earlier boot's had begun, or later."""
        uptime = min(self.started, earlier.started)
        return self.first_offset + self.started >= earlier.wall_offset + uptime - TOLERANCE


class Shift(NamedTuple):
    seconds: float  # Adding this to a boot's monotonic time gives the present boot's.
    is_uncertain: bool


def present_boot(last: Boot | None, boot_id: str, now: float, wall: float) -> Boot:
    """Return the last boot if the machine is still in it, and otherwise a new one."""
    if last and boot_id and last.id == boot_id and now >= last.seen:
        return last
    boot = Boot(last.number + 1 if last else 1, boot_id, now, now, wall - now, wall - now)
    if last and last.broker_offset is not None:
        boot.floor = last.broker_offset + last.seen
        boot.is_suspect = last.began_wrong and last.first_offset + last.started >= last.floor - TOLERANCE
    elif last:
        boot.floor, boot.is_suspect = last.floor, last.is_suspect
    return boot


def shifts_to(present: Boot, earlier: Sequence[Boot]) -> dict[int, Shift]:
    """Return the shift of each earlier boot, by its number."""
    has_date = present.broker_offset is not None or present.is_plausible
    knows_date = present.broker_offset is not None or present.was_set or not present.is_suspect
    # Where the machine's clock is about right, both dates come from it, so that its small error cancels.
    own = present.wall_offset if abs(present.wall_offset - present.offset) <= TOLERANCE else present.offset
    shifts, next_start = {}, present.started
    later_wrong = [present] if present.began_wrong else []
    for boot in reversed(earlier):
        if boot.broker_offset is None:
            seconds, is_possible = boot.wall_offset - own, boot.is_plausible
            has_passed_error_on = any(each.may_continue(boot) for each in later_wrong)
            is_believed = boot.was_set or not (boot.is_suspect or has_passed_error_on)
        else:
            seconds, is_possible, is_believed = boot.broker_offset - present.offset, True, True
        latest = next_start - boot.seen  # With this shift, it would have ended as the next one began.
        is_possible = is_possible and has_date and seconds <= latest + TOLERANCE
        is_certain = is_possible and is_believed and knows_date
        is_usable = is_certain or (is_possible and latest - seconds < LONGEST_GUESS)
        shift = shifts[boot.number] = Shift(min(seconds, latest) if is_usable else latest, not is_certain)
        next_start = boot.started + (shift.seconds if is_certain else latest)
        if boot.began_wrong:
            later_wrong.append(boot)
    return shifts
