"""Names the frames that show a link's troubles."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from pubsub_udp.analysis.figures import Report, Row
from pubsub_udp.analysis.wording import file_name

EVENT_NAMES: Final = {
    "lost_after": "lost after capture",
    "lost_before": "next after a loss",  # the lost datagram itself is not in the capture
    "outage": "outage",
    "retransmitted": "resent",
    "retransmitted_needlessly": "resent needlessly",
    "reordered": "reordered",
}
_FRAMES_OF_AN_EVENT: Final = 3


def example_frames(report: Report, link: Row, events: Sequence[str]) -> str:
    """Return text such as `17, 40 (lost after capture); 19 (resent)`. With several files, it says which."""
    groups = []
    for event in events:
        by_file = defaultdict(list)
        for example in [each for each in link["examples"] if each["event"] == event][:_FRAMES_OF_AN_EVENT]:
            by_file[example["file"]].append(str(example["frame"]))
        for path, frames in by_file.items():
            place = f" of {file_name(report, path)}" if len(report["files"]) > 1 else ""
            groups.append(f"{', '.join(frames)}{place} ({EVENT_NAMES[event]})")
    return "; ".join(groups)
