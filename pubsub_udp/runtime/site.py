"""Works out a broker's surroundings from what its user has typed."""

import socket
from collections.abc import Sequence

from pubsub_udp.broker.site import Site
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime.addresses import (
    is_loopback,
    is_wildcard,
    parse_address,
    reachable_from,
    resolve,
    resolve_destination,
)
from pubsub_udp.transport.node import Address, format_address, plain_host


async def find_site(local: Address, announce: str | None, peers: Sequence[str]) -> Site:
    public = local if announce is None else (await resolve(announce, local[1]))[0]
    announced = "" if is_wildcard(public) else plain_host(public[0]), public[1] or local[1]
    return Site(local, announced, [await _addresses_of(peer, local) for peer in peers])


def peer_list(peers: str | Sequence[str]) -> list[str]:
    if not isinstance(peers, str | list | tuple):
        raise InvalidArgument(f"peers must be a list of 'HOST:PORT', not {peers!r}")
    listed = [peers] if isinstance(peers, str) else list(peers)
    for peer in listed:
        parse_address(peer)
    return listed


async def _addresses_of(peer: str, local: Address) -> list[Address]:
    """A broker calls its peers from the socket that it listens on."""
    found = reachable_from(local, await resolve_destination(peer))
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
    """One that no other broker of a network is likely to have."""
    return f"{socket.gethostname()}:{address[1]}" if is_wildcard(address) else format_address(address)
