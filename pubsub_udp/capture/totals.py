"""These totals count all that a capture file holds, whoever's traffic it is."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeVar

import numpy as np

from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.frames import NO_LINK_TYPE, NO_TIME, Frames
from pubsub_udp.capture.network import Datagrams
from pubsub_udp.capture.protocols import LINK_TYPE, link_name, protocol_name

_COUNTS: Final = ("frames", "udp_datagrams", "udp_payload_bytes", "cut_datagrams")
_PORTS_SHOWN: Final = 5

_Key = TypeVar("_Key", int, str)


class Count(NamedTuple):
    of: int
    frames: int


class SplitSummary(NamedTuple):
    """This holds the final `SplitTotals` of one split, in a form that a table can store."""

    path: bytes  # as the file system has it, which need not be UTF-8
    start: int
    frames: int
    udp_datagrams: int
    udp_payload_bytes: int
    cut_datagrams: int
    first_ns: int | None
    last_ns: int | None
    earliest_ns: int | None
    latest_ns: int | None
    by_port: tuple[Count, ...]
    skipped: tuple[Count, ...]
    cautions: tuple[str, ...]
    damage: str | None


@dataclass
class SplitTotals:
    path: str
    start: int
    frames: int = 0
    udp_datagrams: int = 0
    udp_payload_bytes: int = 0
    cut_datagrams: int = 0  # by the snap length
    first_ns: int | None = None
    last_ns: int | None = None
    earliest_ns: int | None = None  # These two differ from those above if records are out of order.
    latest_ns: int | None = None
    by_port: Counter[int] = field(default_factory=Counter)  # the lower of the two: mostly the server's
    skipped: Counter[int] = field(default_factory=Counter)  # the frames without a datagram, by protocol
    cautions: set[str] = field(default_factory=set)
    damage: str | None = None  # why the rest of the file could not be read

    def add(self, frames: Frames, datagrams: Datagrams) -> None:
        if len(times := frames.time_ns[datagrams.frame]):
            first_ns, self.last_ns = (None if each == NO_TIME else each for each in times[[0, -1]].tolist())
            if not self.udp_datagrams:
                self.first_ns = first_ns
        if len(times := times[times != NO_TIME]):
            self.earliest_ns = _extreme(min, [self.earliest_ns, int(times.min())])
            self.latest_ns = _extreme(max, [self.latest_ns, int(times.max())])
        self.frames += len(frames.start)
        self.udp_datagrams += len(datagrams.frame)
        self.udp_payload_bytes += int((datagrams.end - datagrams.start).sum())
        self.cut_datagrams += int((datagrams.captured_end < datagrams.end).sum())
        counts = np.bincount(np.minimum(datagrams.source.port, datagrams.destination.port))
        ports = np.flatnonzero(counts)
        self.by_port.update(dict(zip(ports.tolist(), counts[ports].tolist(), strict=True)))
        self.skipped.update(datagrams.skipped)
        self.cautions.update(_link_problems(datagrams.skipped))

    def summary(self) -> SplitSummary:
        return SplitSummary(**vars(self))._replace(
            path=os.fsencode(self.path),
            by_port=tuple(map(Count._make, self.by_port.items())),
            skipped=tuple(map(Count._make, self.skipped.items())),
            cautions=tuple(self.cautions),
        )


def file_entry(file: CaptureFile, splits: Sequence[SplitSummary]) -> dict[str, Any]:
    """Return the file's part of the report, from its splits in file order."""
    with_udp = [split for split in splits if split.udp_datagrams]
    by_port: Counter[int] = Counter()
    skipped: Counter[str] = Counter()
    for split in splits:
        by_port.update(dict(split.by_port))
        for protocol, count in split.skipped:
            skipped[protocol_name(protocol)] += count
    busiest = _largest_first(by_port)[:_PORTS_SHOWN]
    problems = [file.problem, *(split.damage for split in splits)]
    problems += sorted({caution for split in splits for caution in split.cautions})
    return {
        "path": file.path,
        "format": file.format_name,
        **{name: None if file.problem else sum(getattr(split, name) for split in splits) for name in _COUNTS},
        "first_ns": with_udp[0].first_ns if with_udp else None,
        "last_ns": with_udp[-1].last_ns if with_udp else None,
        "earliest_ns": _extreme(min, [split.earliest_ns for split in with_udp]),
        "latest_ns": _extreme(max, [split.latest_ns for split in with_udp]),
        "busiest_ports": [{"port": port, "udp_datagrams": count} for port, count in busiest],
        "skipped": [{"what": what, "frames": count} for what, count in _largest_first(+skipped)],
        "problem": "; ".join(dict.fromkeys(filter(None, problems))) or None,
    }


def _link_problems(skipped: Iterable[int]) -> Iterator[str]:
    for link_type in (protocol - LINK_TYPE for protocol in skipped):
        if link_type == NO_LINK_TYPE:
            yield "packets of an interface that the file does not describe were passed over"
        elif link_type >= 0:
            yield f"{link_name(link_type)} is not supported; its frames were passed over"


def _largest_first(counts: Counter[_Key]) -> list[tuple[_Key, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _extreme(choose: Callable[[list[int]], int], times: list[int | None]) -> int | None:
    known = [time_ns for time_ns in times if time_ns is not None]
    return choose(known) if known else None
