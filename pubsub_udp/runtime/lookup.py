"""Look up a HOST:PORT once, without blocking the event loop."""

from pubsub_udp.runtime.addresses import LookupFailed, addresses_found, parse_address, parse_destination
from pubsub_udp.runtime.event_loop import EventLoop
from pubsub_udp.transport.node import Address
from pubsub_udp.wire.header import DEFAULT_PORT


async def resolve(loop: EventLoop, text: str, default_port: int = DEFAULT_PORT) -> list[Address]:
    """Return the socket addresses of a HOST:PORT, or raise `LookupFailed`."""
    host, port = parse_address(text, default_port)
    try:
        found = await loop.getaddrinfo(host, port)
    except (OSError, UnicodeError) as error:
        raise LookupFailed.from_error(host, error) from None
    return addresses_found(host, found)


async def resolve_destination(loop: EventLoop, text: str) -> list[Address]:
    """Resolve an address to connect to. A wildcard address means this machine."""
    parse_destination(text)
    addresses = await resolve(loop, text)
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return [(loopback.get(host, host), *rest) for host, *rest in addresses]
