"""These functions check the arguments that an application passes to a client."""

import math
from collections.abc import Sequence
from typing import Final

from pubsub_udp.arguments import shown
from pubsub_udp.errors import InvalidArgument, MessageTooLarge, NotAdvertised
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import check_name
from pubsub_udp.wire.attributes import decode_attributes
from pubsub_udp.wire.batch import DeliveryOptions
from pubsub_udp.wire.control import MAX_HISTORY
from pubsub_udp.wire.header import MAX_MESSAGE

LONGEST_TTL: Final = 1e12  # seconds; a longer time to live is cut to this

Payload = bytes | bytearray | memoryview | str


def as_bytes(payload: Payload) -> bytes:
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload)
    if not isinstance(payload, str):
        raise InvalidArgument(f"a payload must be bytes or str, not {type(payload).__name__}")
    try:
        return payload.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"the payload is not valid UTF-8 ({error.reason}); pass it as bytes") from None


def too_large(what: str, size: int) -> MessageTooLarge:
    return MessageTooLarge(f"the {what} has {size:,} bytes; the limit is 16 MiB ({MAX_MESSAGE:,})")


def as_body(payload: Payload, what: str) -> bytes:
    body = as_bytes(payload)
    if len(body) > MAX_MESSAGE:
        raise too_large(what, len(body))
    return body


def handling_of(ttl: float | None, to: str | None, retain: bool = False) -> DeliveryOptions:
    if ttl is not None and not (isinstance(ttl, int | float) and ttl > 0):
        raise InvalidArgument(f"ttl must be a number of seconds above 0, not {shown(ttl)}")
    if to is not None:
        check_name(to, "recipient")
        if retain:
            raise InvalidArgument("a message with a recipient cannot be retained")
    return DeliveryOptions(
        None if ttl is None else round(min(ttl, LONGEST_TTL) * 1e6), to, retain=bool(retain)
    )


def check_history(count: int) -> None:
    if type(count) is not int or not 0 <= count <= MAX_HISTORY:
        raise InvalidArgument(f"history must be a whole number from 0 to {MAX_HISTORY:,}, not {shown(count)}")


def check_advertised(topic: str, filters: Sequence[Filter], encoded: bytes) -> None:
    """Judge the attributes as the broker will read them, since numpy's floats compare in their own way."""
    attributes = decode_attributes(encoded) if filters else {}
    if filters and not any(where.matches(attributes) for where in filters):
        advertised = "; ".join(map(str, filters))
        raise NotAdvertised(
            f"the message's attributes lie outside what is advertised on {topic!r}: {advertised}"
        )


def checked_expiry(durable: str | None, expiry: float | None) -> int:
    """Return the expiry in whole seconds, or 0 to leave it to the broker."""
    if durable is not None:
        check_name(durable, "durable subscription's name")
    if expiry is None:
        return 0
    if durable is None:
        raise InvalidArgument("only a durable subscription has an expiry; name it with --durable (durable=)")
    if not isinstance(expiry, int | float) or not 0 < expiry < 1 << 32:
        raise InvalidArgument(f"expiry must be above 0 seconds and below 136 years, not {shown(expiry)}")
    return min(math.ceil(expiry), (1 << 32) - 1)
