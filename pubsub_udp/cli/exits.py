"""The command line exits with these statuses."""

from typing import Final

DONE: Final = 0
FAILED: Final = 1
WRONG_USAGE: Final = 2
MISSED: Final = 3
INTERRUPTED: Final = 130
