"""Formats figures, times and names as people read them."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Final

from pubsub_udp.analysis.figures import Report, Row, capture_span
from pubsub_udp.text import counted, printable

UNKNOWN: Final = "?"
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_LONGEST_NAME: Final = 60


def count(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def were(value: int) -> str:
    return "was" if value == 1 else "were"


def share(part: float | None, whole: float | None) -> str:
    """Format a percentage. Never round some to 0%, or most to 100%."""
    if part is None or not whole:
        return UNKNOWN
    percent = 100 * part / whole
    if 0 < percent < 0.01:
        return "<0.01%"
    if 99.9 < percent < 100:
        return ">99.9%"
    return f"{percent:.0f}%" if percent in (0, 100) else f"{percent:.{2 if percent < 10 else 1}f}%"


def number(value: float | None) -> str:
    """Format three significant digits, but keep all before the point and at most three after it."""
    if value is None:
        return UNKNOWN
    decimals = min(max(2 - math.floor(math.log10(abs(float(f"{value:.3g}")))), 0), 3) if value else 0
    return f"{value:,.{decimals}f}"


def duration(ms: float) -> str:
    return f"{number(ms)} ms" if abs(ms) < 1000 else f"{number(ms / 1000)} s"


def bit_rate(bps: float | None) -> str:
    if bps is None:
        return UNKNOWN
    prefix, factor = next(
        (unit for unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if bps >= unit[1]), ("", 1.0)
    )
    return f"{number(bps / factor)} {prefix}bit/s"


def listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def quoted(name: str) -> str:
    """Quote a name. Shorten a long one in the middle, since names differ at either end."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 + 3 :]}"
    return f'"{printable(name, is_name=True)}"'


def file_name(report: Report, path: str) -> str:
    """Return a file's name without its folder, unless another file has the same name."""
    name = path.rpartition("/")[2]
    namesakes = sum(file["path"].rpartition("/")[2] == name for file in report["files"])
    return printable(name if namesakes == 1 else path, is_name=True)


def frame_name(report: Report, path: str, frame: int) -> str:
    return f"{frame} of {file_name(report, path)}" if len(report["files"]) > 1 else str(frame)


def host_of(address: str) -> str:
    return address.rpartition(":")[0]


def broker_name(row: Row, end: str) -> str:
    """Return the name of the broker at a row's `src` or `dst`. Without a handshake, return its address."""
    return quoted(row[f"{end}_broker"]) if row[f"{end}_broker"] else str(row[end])


def hop_name(row: Row) -> str:
    return f"{broker_name(row, 'src')} to {broker_name(row, 'dst')}"


def link_name(link: Row) -> str:
    if link["between_brokers"]:
        brokers = (
            f"broker {hop_name(link)}" if link["src_broker"] or link["dst_broker"] else "between brokers"
        )
        return f"{link['src']} to {link['dst']} ({brokers})"
    client = f" (client {quoted(link['client'])})" if link["client"] else ""
    return f"{link['src']} to {link['dst']}{client}"


class TimeFormatter:
    """Gives times as seconds into the capture, which `--since` and Wireshark show, and in UTC."""

    def __init__(self, report: Report) -> None:
        span = capture_span(report)
        self.start_ns, self.end_ns = span or (0, 0)

    def seconds(self, time_ns: int) -> float:
        return (time_ns - self.start_ns) / 1e9

    def offset(self, time_ns: int) -> str:
        return f"{round(self.seconds(time_ns), 3) + 0.0:.3f}"  # Adding 0.0 turns -0.0 into 0.0.

    def date_and_time(self, time_ns: int) -> str:
        try:
            moment = _EPOCH + timedelta(microseconds=time_ns // 1000)
        except OverflowError:
            return UNKNOWN
        return moment.replace(tzinfo=None).isoformat(" ", "milliseconds")

    def time_of_day(self, time_ns: int) -> str:
        """Return the time in UTC, with the date if the capture spans several days."""
        text = self.date_and_time(time_ns)
        dates = {self.date_and_time(end)[:10] for end in (self.start_ns, self.end_ns)}
        return text.rpartition(" ")[2] if len(dates) == 1 else text

    def moment(self, time_ns: int) -> str:
        return f"{self.offset(time_ns)} s ({self.time_of_day(time_ns)} UTC)"

    def period(self, start_ns: int, end_ns: int) -> str:
        """Describe a period. Clip it to the capture, since intervals may reach past its ends."""
        start_ns, end_ns = max(start_ns, self.start_ns), min(end_ns, self.end_ns)
        return f"between {self.moment(start_ns)} and {self.offset(max(end_ns, start_ns))} s"


def scope(report: Report) -> str:
    """Return one line on what was analysed."""
    files, timeline = report["files"], TimeFormatter(report)
    frames = sum(file["frames"] or 0 for file in files)
    text = f"{counted(frames, 'frame')} in {counted(len(files), 'file')}"
    if capture_span(report):
        length = duration((timeline.end_ns - timeline.start_ns) / 1e6)
        text += f", {length} from {timeline.date_and_time(timeline.start_ns)} UTC"
    limits = [
        f"{word} {timeline.moment(report['window'][name])}"
        for word, name in (("from", "since_ns"), ("before", "until_ns"))
        if report["window"][name] is not None
    ]
    return f"{text}. Only packets {' and '.join(limits)} count." if limits else f"{text}."
