"""The store reaches the machine through this, so the simulator can give its own clocks, boots and disk."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol


class SystemClock(Protocol):
    def time(self) -> float: ...

    def monotonic(self) -> float: ...


class Machine(NamedTuple):
    clock: SystemClock
    boot_id: str
    disk_usage: Callable[[Path], tuple[int, int, int]]  # as `shutil.disk_usage`
    can_lose_power: bool = True  # If False, commits need not be synced.


def read_boot_id() -> str:
    """Return the kernel's name for this boot. Without one, every start of the broker counts as a new boot."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
