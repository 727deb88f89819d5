"""Opens a client, and closes it so that nothing is lost in silence."""

import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from random import SystemRandom
from typing import Final

from pubsub_udp.client.base import ClientNode
from pubsub_udp.client.classic import ClassicClient
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.errors import AddressUnavailable, InvalidArgument
from pubsub_udp.runtime import addresses
from pubsub_udp.runtime.client import Client
from pubsub_udp.runtime.lifetime import in_background, open_socket
from pubsub_udp.runtime.pump import Pump
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.udp import SOCKET_BUFFER
from pubsub_udp.transport.node import Address
from pubsub_udp.wire.header import MAX_DATAGRAM

log = logging.getLogger("pubsub_udp")

CLOSE_WAIT: Final = 2.0


@asynccontextmanager
async def connect(
    broker: str | Sequence[str] | None = None,
    *,
    name: str | None = None,
    bind: str | None = None,
    mtu: int = MAX_DATAGRAM,
    keepalive: float = 1.0,
    timeout: float = 10.0,
    classic: bool = False,
    pcap: FilePath | None = None,
    receive_buffer: int = SOCKET_BUFFER,
    offload: bool = True,
) -> AsyncIterator[Client]:
    """Connects to the first of the brokers that answers, and reconnects for as long as the block runs.

    Leaving the block normally waits for confirmation, as `flush` does.
    """
    random = SystemRandom()
    name = f"client-{random.getrandbits(48):012x}" if name is None else name
    settings = ClientSettings(name=name, mtu=mtu, keepalive=keepalive)
    if not timeout > 0:
        raise InvalidArgument(f"timeout must be above 0 seconds, not {timeout}")
    brokers = _broker_list(broker)
    local, destinations = await _plan_route(brokers, bind)
    with open_socket(local, pcap, receive_buffer, offload) as sock:
        node: ClientNode
        if classic:
            node = ClassicClient(settings, destinations, random)
        else:
            node = WindowedClient(settings, destinations, sock.window, random, log)
        pump = Pump(node, sock, " or ".join(brokers), timeout)
        client = Client(name, pump)
        try:
            async with in_background(pump.driver.run):
                await pump.connected()
                yield client
                while not node.publisher.is_settled:  # other tasks may publish while this one waits
                    await client.flush()
        finally:
            await pump.close(CLOSE_WAIT)


def _broker_list(broker: str | Sequence[str] | None) -> list[str]:
    if broker is None:
        return (os.environ.get(addresses.BROKER_VARIABLE) or addresses.DEFAULT_ADDRESS).split(",")
    brokers = [broker] if isinstance(broker, str) else broker
    if (
        not isinstance(brokers, list | tuple)
        or not brokers
        or not all(isinstance(each, str) for each in brokers)
    ):
        raise InvalidArgument(f"the broker must be 'HOST:PORT' or a list of those, not {broker!r}")
    return list(brokers)


async def _plan_route(brokers: list[str], bind: str | None) -> tuple[Address, list[Address]]:
    destinations: list[Address] = []
    unknown: list[AddressUnavailable] = []
    for text in brokers:
        try:
            destinations += await addresses.resolve_destination(text)
        except AddressUnavailable as error:
            unknown.append(error)
    if not destinations:
        raise unknown[0]
    for failure in unknown:
        log.warning("%s", failure)
    local = (await addresses.resolve(bind, 0))[0] if bind else addresses.wildcard_for(destinations)
    if reachable := addresses.reachable_from(local, destinations):
        return local, reachable
    raise InvalidArgument(f"cannot call {brokers[0]} from {bind}: one is IPv4 and the other IPv6")
