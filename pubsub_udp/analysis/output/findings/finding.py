"""Defines a finding, which is one statement about a capture."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Level(StrEnum):
    PROBLEM = "problem"
    FINE = "fine"
    NOTE = "note"
    LIMIT = "limit"  # a limit of the capture, not a fault of the network


class Finding(NamedTuple):
    level: Level
    headline: str
    details: Sequence[str] = ()
    frames: str = ""  # examples to open in Wireshark
