"""Check the types of the keywords that applications pass, so that a mistake fails at once and by name."""

import inspect
import math
import os
import re
import reprlib
from numbers import Integral, Real
from typing import Any, Final

from pubsub_udp.errors import InvalidArgument

# Compiled code raises a bare TypeError for an argument that is not of its annotated type. So a parameter that
# comes straight from an application has this type, which lets our own checks name the mistake.
Unchecked = Any

LARGEST_INTEGER: Final = (1 << 63) - 1
_SIZE_UNITS: Final = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_SIZE: Final = r"([0-9]+(?:\.[0-9]+)?) ?([kmg]i?|)b?"
_UNITS: Final = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_DURATION_PART: Final = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)([smhdw])"


def shown(value: object) -> str:
    """Return a short form of any value for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of over 4,300 digits
        return "a number with thousands of digits"


def check_number(name: str, value: object) -> None:
    """Accept infinity, but not NaN, a bool, or an integer that is too large to store or send."""
    if isinstance(value, Integral) and not -LARGEST_INTEGER <= int(value) <= LARGEST_INTEGER:
        raise InvalidArgument(f"{name} must fit in 64 bits, and {shown(value)} does not")
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise InvalidArgument(f"{name} must be a number, not {shown(value)}")


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as "90s", "1h30m" or "7d". A plain number is seconds."""
    written = text.strip().lower()
    written += "s" if re.fullmatch(r"[0-9.]+", written) else ""
    if not re.fullmatch(f"(?:{_DURATION_PART})+", written):
        raise InvalidArgument(f"{shown(text)} is no length of time; write one such as 90s, 30m, 24h or 7d")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, written))


def parse_size(name: str, text: str) -> float:
    """Return the bytes in a text such as "500000", "100M" or "1GiB"."""
    if not (found := re.fullmatch(_SIZE, text, re.ASCII | re.IGNORECASE)):
        raise InvalidArgument(f"{name} must be a size such as 500000, 100M or 1GiB, not {shown(text)}")
    return round(float(found[1]) * _SIZE_UNITS[found[2].lower()], 0)


def check_flag(name: str, value: object) -> None:
    """Refuse other values than True and False, since a string such as "no" would count as true."""
    if value not in (True, False, None):
        raise InvalidArgument(f"{name} must be True or False, not {shown(value)}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a str, not {shown(value)}")


def check_function(name: str, value: object) -> None:
    """Accept a callback or None. An async function would be called but never run."""
    if inspect.iscoroutinefunction(value):
        raise InvalidArgument(f"{name} must be a plain function, not an async one")
    if not (value is None or callable(value)):
        raise InvalidArgument(f"{name} must be a plain function, not {shown(value)}")


def check_path(name: str, value: object) -> None:
    """Refuse an integer too, which `open` would take for a file descriptor."""
    try:
        is_path = isinstance(value, str | bytes | os.PathLike) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        raise InvalidArgument(f"{name} has letters that this system's file names lack: {value!r}") from None
    if not is_path:
        raise InvalidArgument(f"{name} must be a path, not {shown(value)}")
