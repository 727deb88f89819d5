"""These types parse the values of `--since`, `--until` and `--interval`."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Final, Literal

import click

_SECONDS_IN: Final[dict[str | None, Decimal | int]] = {
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
    None: 1,
}
_DURATION: Final = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?) ?(ms|s|min|m|h|d)?", re.ASCII)
_FRACTION: Final = re.compile(r"(?<=:\d\d)[.,](\d+)", re.ASCII)
_EPOCH: Final = datetime.fromtimestamp(0, UTC)

_EPOCH_SECONDS_FROM: Final = 10**9  # the year 2001; no capture lasts 31 years
_EPOCH_NS_FROM: Final = 10**18
_LATEST_NS: Final = 2**63 - 1
_ABSOLUTE_FROM: Final = 10**12  # `analysis.analyze` takes values from here up for nanoseconds since the epoch
_SHORTEST_INTERVAL: Final = Decimal("0.001")

_MOMENTS: Final = (
    "seconds from the capture's start (90, 1.5m), epoch seconds (1700000000.5) "
    "or an ISO 8601 time (2023-11-14T22:13:20Z)"
)


class Moment(click.ParamType):  # type: ignore[type-arg]  # it takes no type arguments before click 8.4
    """A moment becomes seconds from the capture's start, or else nanoseconds since the epoch."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        number = _seconds(text)
        if number is not None and number < _EPOCH_SECONDS_FROM:
            return float(number)
        if number is None:
            time_ns = _iso_time_ns(text)
        else:
            time_ns = int(number if number >= _EPOCH_NS_FROM else number * 10**9)
        if time_ns is None:
            self.fail(f"{text!r} is not a time: give {_MOMENTS}", param, ctx)
        if not _ABSOLUTE_FROM <= time_ns <= _LATEST_NS:
            self.fail(f"{text!r} is not between the years 1970 and 2262: give {_MOMENTS}", param, ctx)
        return time_ns


class Interval(click.ParamType):  # type: ignore[type-arg]  # it takes no type arguments before click 8.4
    name = "length"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float | Literal["auto"]:
        text = str(value).strip()
        if text == "auto":
            return "auto"
        seconds = _seconds(text)
        if seconds is None or not _SHORTEST_INTERVAL <= seconds < _EPOCH_SECONDS_FROM:
            cure = "give seconds, from 0.001 up (10, 100ms, 5m, 1h), or `auto`"
            self.fail(f"{text!r} is not an interval's length: {cure}", param, ctx)
        return float(seconds)


def check_order(since: float | None, until: float | None) -> None:
    """Check that the window starts before it ends.

    A time in the capture and a date can be compared only once the capture has been read.
    """
    if since is None or until is None or (since >= _ABSOLUTE_FROM) != (until >= _ABSOLUTE_FROM):
        return
    if since >= until:
        raise click.UsageError("--since must be earlier than --until")


def _seconds(text: str) -> Decimal | None:
    """Parse seconds exactly, since a float would round away an epoch time's nanoseconds."""
    match = _DURATION.fullmatch(text)
    return Decimal(match[1]) * _SECONDS_IN[match[2]] if match else None


def _iso_time_ns(text: str) -> int | None:
    """Parse an ISO time. One without a zone is local, as tcpdump prints it."""
    fraction = _FRACTION.search(text)
    whole = re.sub(r" ?(UTC|z)$", "Z", _FRACTION.sub("", text, count=1))
    try:
        since_epoch = datetime.fromisoformat(whole).astimezone(UTC) - _EPOCH
    except (ValueError, OverflowError, OSError):
        return None
    return since_epoch // timedelta(microseconds=1) * 1000 + int(
        fraction[1][:9].ljust(9, "0") if fraction else 0
    )
