"""What a capture file holds, whoever's traffic it is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np

from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.frames import NO_TIME, Frames
from pubsub_udp.capture.link import link_problems
from pubsub_udp.capture.network import Datagrams

_COUNTS: Final = ("frames", "udp_datagrams", "udp_payload_bytes", "cut_datagrams")
_PORTS_SHOWN: Final = 5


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
    by_port: Counter[int] = field(default_factory=Counter)  # the lower of the two: mostly the server's
    cautions: set[str] = field(default_factory=set)
    damage: str | None = None  # why the rest of the file could not be read

    def add(self, frames: Frames, datagrams: Datagrams) -> None:
        if len(datagrams.frame):
            times = frames.time_ns[datagrams.frame[[0, -1]]].tolist()
            first_ns, self.last_ns = (None if time_ns == NO_TIME else time_ns for time_ns in times)
            if not self.udp_datagrams:
                self.first_ns = first_ns
        self.frames += len(frames.start)
        self.udp_datagrams += len(datagrams.frame)
        self.udp_payload_bytes += int((datagrams.end - datagrams.start).sum())
        self.cut_datagrams += int((datagrams.captured_end < datagrams.end).sum())
        counts = np.bincount(np.minimum(datagrams.source.port, datagrams.destination.port))
        ports = np.flatnonzero(counts)
        self.by_port.update(dict(zip(ports.tolist(), counts[ports].tolist(), strict=True)))
        self.cautions.update(link_problems(frames))


def file_entry(file: CaptureFile, splits: Sequence[SplitTotals]) -> dict[str, Any]:
    """The file's part of the report, from its splits in file order."""
    with_udp = [split for split in splits if split.udp_datagrams]
    by_port: Counter[int] = Counter()
    for split in splits:
        by_port.update(split.by_port)
    busiest = sorted(by_port.items(), key=lambda item: (-item[1], item[0]))[:_PORTS_SHOWN]
    problems = [file.problem, *(split.damage for split in splits)]
    problems += sorted({caution for split in splits for caution in split.cautions})
    return {
        "path": file.path,
        "format": file.format_name,
        **{name: None if file.problem else sum(getattr(split, name) for split in splits) for name in _COUNTS},
        "first_ns": with_udp[0].first_ns if with_udp else None,
        "last_ns": with_udp[-1].last_ns if with_udp else None,
        "busiest_ports": [{"port": port, "udp_datagrams": count} for port, count in busiest],
        "problem": "; ".join(dict.fromkeys(filter(None, problems))) or None,
    }
