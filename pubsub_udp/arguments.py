"""Check the types of the keywords that applications pass, so that a mistake fails at once and by name."""

import math
import os
import reprlib
from numbers import Integral, Real
from typing import Final

from pubsub_udp.errors import InvalidArgument

LARGEST_INTEGER: Final = (1 << 63) - 1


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


def check_flag(name: str, value: object) -> None:
    """Refuse other values than True and False, since a string such as "no" would count as true."""
    if value not in (True, False, None):
        raise InvalidArgument(f"{name} must be True or False, not {shown(value)}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a str, not {shown(value)}")


def check_path(name: str, value: object) -> None:
    """Refuse an integer too, which `open` would take for a file descriptor."""
    try:
        is_path = isinstance(value, str | bytes | os.PathLike) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        raise InvalidArgument(f"{name} has letters that this system's file names lack: {value!r}") from None
    if not is_path:
        raise InvalidArgument(f"{name} must be a path, not {shown(value)}")
