"""Encodes a message's attributes as one JSON object of strings, numbers and booleans."""

import json
import math
from collections.abc import Mapping
from typing import Final

from pubsub_udp.errors import InvalidArgument, MessageTooLarge

MAX_ATTRIBUTES: Final = 64 << 10  # bytes, encoded

Value = str | int | float | bool
Attributes = dict[str, Value]

_ENCODER: Final = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def is_value(value: object) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def encode_attributes(attributes: Mapping[str, Value]) -> bytes:
    if not isinstance(attributes, Mapping):
        raise InvalidArgument(f"attributes must be a dict, not {type(attributes).__name__}")
    for key, value in attributes.items():
        if not isinstance(key, str):
            raise InvalidArgument(f"an attribute's name must be a str, not {key!r}")
        if not is_value(value):
            raise InvalidArgument(
                f"attribute {key!r} must be a string, a finite number or a boolean, not {value!r}"
            )
    try:
        encoded = _ENCODER.encode(dict(attributes)).encode()
    except ValueError as error:
        raise InvalidArgument(f"the attributes cannot be encoded: {error}") from None
    if len(encoded) > MAX_ATTRIBUTES:
        raise MessageTooLarge(f"the attributes take {len(encoded):,} bytes; the limit is 64 KiB")
    return encoded


def decode_attributes(encoded: bytes) -> Attributes:
    """Leave out whatever is not a valid attribute, so that a faulty publisher cannot break a subscriber."""
    try:
        parsed = json.loads(encoded.decode()) if 0 < len(encoded) <= MAX_ATTRIBUTES else None
    except (ValueError, RecursionError):
        return {}
    return (
        {key: value for key, value in parsed.items() if is_value(value)} if isinstance(parsed, dict) else {}
    )
