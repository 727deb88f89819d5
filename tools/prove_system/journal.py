"""Each client notes what it does in a file, with one write for each event, so that a kill loses none.

A message's number is its publisher's run times `RUN`, plus a count within that run. A run is one life of
the process, or one visit. Times are from the monotonic clock, which all processes of a machine share.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

RUN: Final = 10**9
PATTERN: Final = "data/#"


class Event(NamedTuple):
    kind: str
    time: float
    run: int
    topic: str = ""
    number: int | None = None  # For a gap this is its count.
    text: str = ""


class Journal:
    def __init__(self, path: Path) -> None:
        self.run = 1 + max((event.run for event in read_journal(path)), default=0)
        self._file = path.open("ab", buffering=0)

    def note(
        self, kind: str, topic: str = "", number: int | None = None, text: str = "", ago: float = 0
    ) -> None:
        event = Event(kind, round(time.monotonic() - ago, 4), self.run, topic, number, text)
        self._file.write(json.dumps(event).encode() + b"\n")

    def note_message(self, topic: str, payload: bytes) -> None:
        number = number_in(payload)
        self.note("received" if payload == payload_for(topic, number) else "damaged", topic, number)


def read_journal(path: Path) -> Iterator[Event]:
    if path.exists():
        with path.open() as lines:
            yield from (Event(*json.loads(line)) for line in lines if line.endswith("\n"))


def payload_for(topic: str, number: int) -> bytes:
    """Return a payload. Most are small enough to be repaired by copies, and some take several datagrams."""
    size = 4000 if number % 50 == 0 else 500 if number % 7 == 0 else 0
    return number.to_bytes(8) + topic.encode() + bytes([number % 251]) * size


def number_in(payload: bytes) -> int:
    return int.from_bytes(payload[:8])
