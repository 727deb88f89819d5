"""A spool's settings are checked as they are made."""

from dataclasses import dataclass
from typing import Final

from pubsub_udp.arguments import check_flag, check_number, shown
from pubsub_udp.errors import InvalidArgument

DEFAULT_SIZE: Final = 100_000_000
SMALLEST_SIZE: Final = 1000
OVERFLOWS: Final = ("drop", "wait", "refuse")


@dataclass(frozen=True)
class SpoolOptions:
    size: float = DEFAULT_SIZE
    overflow: str = "drop"
    sync: bool = False

    def __post_init__(self) -> None:
        check_number("--spool-size (spool_size=)", self.size)
        if self.size < SMALLEST_SIZE:
            raise InvalidArgument(
                f"--spool-size (spool_size=) must be at least {SMALLEST_SIZE:,} bytes, not {self.size:g}"
            )
        if self.overflow not in OVERFLOWS:
            raise InvalidArgument(
                f"spool_overflow must be 'drop', 'wait' or 'refuse', not {shown(self.overflow)}"
            )
        check_flag("spool_sync", self.sync)
