"""Defines and checks the link settings that clients and brokers share."""

from typing import Final

from pubsub_udp.arguments import shown
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.transport.parameters import LONGEST_KEEPALIVE, SHORTEST_KEEPALIVE
from pubsub_udp.wire.handshake import Repair
from pubsub_udp.wire.header import MAX_DATAGRAM, MIN_DATAGRAM_LIMIT

REPAIR_MODES: Final = {each.name.lower(): each for each in Repair if each}
LINKS: Final = ("default", "metered")
METERED_KEEPALIVE: Final = 60.0


class NotGiven(float):
    """Marks a default, so that it can be told from the same number given on purpose."""


DEFAULT_KEEPALIVE: Final = NotGiven(1.0)


def keepalive_for(link: str, keepalive: float) -> float:
    return METERED_KEEPALIVE if link == "metered" and isinstance(keepalive, NotGiven) else keepalive


def check_link_options(
    link: object, repair: object, mtu: object, keepalive: float, keepalive_name: str
) -> None:
    if link not in LINKS:
        raise InvalidArgument(f"link must be 'default' or 'metered', not {shown(link)}")
    if repair not in tuple(REPAIR_MODES):
        raise InvalidArgument(f"repair must be 'auto', 'off' or 'max', not {shown(repair)}")
    if not isinstance(mtu, int) or not MIN_DATAGRAM_LIMIT <= mtu <= MAX_DATAGRAM:
        raise InvalidArgument(
            "mtu, the largest datagram, must be a whole number from"
            f" {MIN_DATAGRAM_LIMIT} to {MAX_DATAGRAM}, not {shown(mtu)}"
        )
    if not SHORTEST_KEEPALIVE <= keepalive <= LONGEST_KEEPALIVE:
        limits = f"{SHORTEST_KEEPALIVE:g} to {LONGEST_KEEPALIVE:g} s"
        raise InvalidArgument(f"{keepalive_name} must be {limits}, not {shown(keepalive)}")
