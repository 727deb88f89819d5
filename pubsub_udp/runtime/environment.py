"""These functions work out a broker's name, its public address and its peers from what its user has typed."""

import logging
import math
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.node.environment import Environment
from pubsub_udp.runtime.addresses import (
    LookupFailed,
    is_loopback,
    is_name,
    is_wildcard,
    parse_address,
    reachable_from,
)
from pubsub_udp.runtime.event_loop import EventLoop
from pubsub_udp.runtime.lookup import resolve
from pubsub_udp.runtime.resolver import LOOKUP_TIMEOUT, Resolver
from pubsub_udp.transport.node import Address, format_address, plain_host

log = logging.getLogger("pubsub_udp")

LOOKUP_WAIT: Final = 1.0  # the longest that host names delay the start
ANNOUNCE_INTERVAL: Final = 5.0


async def resolve_environment(
    resolver: Resolver, local: Address, announce: str | None, peers: Sequence[str]
) -> Environment:
    """Look up the announced address and the peers.

    A slow name does not stop the start, since it is looked up again.
    """
    destinations = [resolver.destination([peer], partial(_callable_from, local)) for peer in peers]
    loop = resolver.loop
    public, deadline = local, loop.time() + LOOKUP_WAIT
    if announce is not None:
        with loop.move_on_after(LOOKUP_WAIT), suppress(LookupFailed):
            public = (await resolve(loop, announce, local[1]))[0]
    for destination in destinations:
        with loop.move_on_after(deadline - loop.time() if destination.has_names else math.inf):
            await destination.wait_for_answers()
        destination.check_usable()
    return Environment(local, _as_announced(public, local), destinations)


async def follow_announced(
    loop: EventLoop, local: Address, announce: str, on_change: Callable[[str, int], None]
) -> None:
    """Keep looking up the name of `--announce`, and call `on_change` with each new address.

    The wire carries addresses only, so those who dial a member cannot look its name up themselves.
    """
    current, problem = None, ""
    while is_name(parse_address(announce)[0]):
        found, failure = [], LookupFailed.unanswered(announce)
        try:
            with loop.move_on_after(LOOKUP_TIMEOUT):
                found = [_as_announced(each, local) for each in await resolve(loop, announce, local[1])]
        except LookupFailed as error:
            failure = error
        if not found:
            if problem != (problem := str(failure)):
                log.warning("--announce: %s", problem)
        else:
            problem = ""
            # Each change costs the ring an epoch, and a name may have several addresses.
            if current not in found:
                current = found[0]
                on_change(*current)
        await loop.sleep(ANNOUNCE_INTERVAL)


def _as_announced(public: Address, local: Address) -> tuple[str, int]:
    return "" if is_wildcard(public) else plain_host(public[0]), public[1] or local[1]


def peer_list(peers: str | Sequence[str]) -> list[str]:
    if not isinstance(peers, str | list | tuple):
        raise InvalidArgument(f"peers must be a list of 'HOST:PORT', not {peers!r}")
    listed = [peers] if isinstance(peers, str) else list(peers)
    for peer in listed:
        parse_address(peer)
    return listed


def _callable_from(local: Address, peer: str, addresses: list[Address]) -> list[Address]:
    """Return the peer's addresses that the listening socket can reach, since a broker dials from it."""
    found = reachable_from(local, addresses)
    if not found:
        raise InvalidArgument(
            f"cannot call the peer {peer} from {format_address(local)}: one is IPv4 and the other IPv6"
        )
    if is_loopback(local) and not (found := list(filter(is_loopback, found))):
        raise InvalidArgument(
            f"cannot call the peer {peer} from loopback; --listen on an address that it can reach"
        )
    return found


def name_for(address: Address) -> str:
    """Return a name that no other broker is likely to have. It leaves out the scope, which is only local."""
    return f"{socket.gethostname()}:{address[1]}" if is_wildcard(address) else format_address(address[:2])
