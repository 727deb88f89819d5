"""`connect` checks its keywords, and puts a client together from its port, its node and its runner."""

import logging
import math
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from random import SystemRandom
from typing import TYPE_CHECKING, Any, Final, Generic, TypeVar

from pubsub_udp.arguments import check_flag, check_function, check_number, check_path, check_text, shown
from pubsub_udp.client.checks import Payload
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.node import ClientNode
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import new_client_name
from pubsub_udp.runtime import addresses
from pubsub_udp.runtime.client import BaseClient
from pubsub_udp.runtime.client_runner import ClientRunner, State
from pubsub_udp.runtime.event_loop import EventLoop
from pubsub_udp.runtime.in_process import BROKER_ADDRESS, InProcessPort
from pubsub_udp.runtime.lookup import resolve
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.resolver import Resolver
from pubsub_udp.runtime.rotation import rotation_of
from pubsub_udp.runtime.session import leave_will, open_session
from pubsub_udp.runtime.sockets import open_socket, rotate_capture
from pubsub_udp.runtime.udp import SOCKET_BUFFER, UdpSocket, check_receive_buffer
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.link_options import DEFAULT_KEEPALIVE
from pubsub_udp.transport.node import Address, format_host
from pubsub_udp.wire.header import MAX_DATAGRAM

if TYPE_CHECKING:
    from pubsub_udp.broker.keys import Key
    from pubsub_udp.runtime.broker import BaseBroker

log = logging.getLogger("pubsub_udp")

# Each batch costs a spool two commits, so a flood goes longer before it lets other tasks run and sends.
SPOOLED_SLICE: Final = 0.01

Client = TypeVar("Client", bound=BaseClient[Any])


class Connector(Generic[Client]):
    """Each event loop's `connect` is the method of one of these."""

    def __init__(self, current_loop: Callable[[], EventLoop], client_class: type[Client]) -> None:
        self._current_loop = current_loop
        self._client_class = client_class

    @asynccontextmanager
    async def connect(
        self,
        broker: "str | Sequence[str] | BaseBroker | None" = None,
        *,
        name: str | None = None,
        bind: str | None = None,
        mtu: int = MAX_DATAGRAM,
        keepalive: float = DEFAULT_KEEPALIVE,
        link: str = "default",
        repair: str | None = None,
        timeout: float | None = 10.0,
        wait: bool = True,
        spool: FilePath | None = None,
        spool_size: int | str | None = None,
        spool_overflow: str | None = None,
        spool_sync: bool = False,
        nice: int = 0,
        will_topic: str | None = None,
        will_payload: Payload | None = None,
        on_ack: Callable[[Acknowledgement], object] | None = None,
        on_state: Callable[[State], object] | None = None,
        key_file: FilePath | None = None,
        classic: bool = False,
        pcap: FilePath | None = None,
        pcap_seconds: float | None = None,
        pcap_size: int | str | None = None,
        pcap_files: int | None = None,
        receive_buffer: int = SOCKET_BUFFER,
        offload: bool = True,
    ) -> AsyncIterator[Client]:
        """Connect to the first of the brokers that answers, and reconnect for as long as the block runs.

        Leaving the block normally waits for confirmation, as `flush` does. With `wait=False`, entering it
        does not wait for a broker, and leaving it does not fail for want of one. The same holds with
        `spool`, a folder in which messages wait until they are confirmed, also across restarts.
        """
        loop = self._current_loop()
        await loop.checkpoint_if_cancelled()
        timeout = math.inf if timeout is None else timeout
        _check_keywords(timeout, bind, key_file, pcap, receive_buffer)
        for keyword, flag in (("wait", wait), ("classic", classic), ("offload", offload)):
            check_flag(keyword, flag)
        check_function("on_ack", on_ack)
        check_function("on_state", on_state)
        rotation = rotation_of(pcap, pcap_seconds, pcap_size, pcap_files)
        random = SystemRandom()
        key = None if key_file is None else _read_key(key_file, classic)
        if classic and (link != "default" or repair not in (None, "off")):
            raise InvalidArgument(
                "the classic dialect has neither --link metered nor --repair; leave out --classic"
            )
        if will_payload is not None and will_topic is None:
            raise InvalidArgument("a last will needs a topic: --will-topic (will_topic=)")
        if spool is None and (spool_size is not None or spool_overflow is not None or spool_sync):
            raise InvalidArgument("a spool's options need its folder: --spool DIR (spool=)")
        if classic and spool is not None:
            raise InvalidArgument("the classic dialect has no spool; leave out --classic or --spool")
        settings = ClientSettings(
            name=new_client_name(key.names if key else (), random) if name is None else name,
            mtu=mtu,
            keepalive=keepalive,
            link=link,
            repair=repair,
            nice=nice,
            secret=key.secret if key else None,
        )
        async with AsyncExitStack() as stack:
            opened, drain = None, None
            if spool is not None:
                # Other clients start faster without this import.
                from pubsub_udp.runtime.spooling import open_spool, send_what_can_go

                opened, last_name = stack.enter_context(
                    open_spool(spool, spool_size, spool_overflow, spool_sync)
                )
                wait, drain = False, send_what_can_go
                if name is None and last_name and (key is None or "*" in key.names or key.lists(last_name)):
                    settings = replace(settings, name=last_name)
            port: UdpSocket | InProcessPort
            resolver = None
            broker = getattr(broker, "_ring_address", None) or broker
            if broker is None or isinstance(broker, str | list | tuple):
                brokers = _broker_list(broker)
                local = (await resolve(loop, bind, 0))[0] if bind else addresses.wildcard_for(brokers)
                resolver = Resolver(loop, await stack.enter_async_context(loop.background_tasks()))
                destination: Destination = await _find_brokers(resolver, brokers, local, timeout, wait)
                port = stack.enter_context(
                    open_socket(loop.socket_class, local, pcap, receive_buffer, offload, rotation)
                )
                if rotation:
                    start_task = await stack.enter_async_context(loop.background_tasks())
                    start_task(partial(rotate_capture, loop, port))
            else:
                port = stack.enter_context(closing(_open_in_process_port(loop, broker, bind or pcap)))
                brokers, destination = ["this process"], Destination([BROKER_ADDRESS])
            node: ClientNode
            if classic:
                # Other clients start faster without this import.
                from pubsub_udp.client.classic import ClassicClient

                node = ClassicClient(settings, destination, random, log)
            else:
                node = WindowedClient(settings, destination, port.window, random, log, opened)
            node.on_ack = on_ack
            if nice:
                node.windowed("nice")
            runner = ClientRunner(loop, node, port, " or ".join(brokers), timeout)
            runner.on_state = on_state
            if opened:
                runner.publish_slice = SPOOLED_SLICE
            if resolver:
                resolver.on_answer = runner.driver.wake
            async with open_session(runner, wait, drain):
                if will_topic is not None:
                    await leave_will(runner, will_topic, b"" if will_payload is None else will_payload, wait)
                yield self._client_class(settings.name, runner)


def _check_keywords(
    timeout: float, bind: object, key_file: object, pcap: object, receive_buffer: int
) -> None:
    """Check the keywords that `ClientSettings` does not hold, before any of them opens a file or socket."""
    check_number("timeout", timeout)
    if timeout <= 0:
        raise InvalidArgument(f"timeout must be above 0 seconds, or None for no limit, not {timeout}")
    if bind is not None:
        check_text("bind", bind)
    for name, path in (("key_file", key_file), ("pcap", pcap)):
        if path is not None:
            check_path(name, path)
    check_number("receive_buffer", receive_buffer)
    check_receive_buffer(receive_buffer)


def _read_key(path: FilePath, classic: bool) -> "Key":
    # A client without a key starts faster without this import.
    from pubsub_udp.runtime.key_files import read_key

    if classic:
        raise InvalidArgument("the classic dialect has no keys; leave out --classic or --key-file")
    return read_key(path)


def _open_in_process_port(loop: EventLoop, broker: object, socket_option: object) -> InProcessPort:
    from pubsub_udp.runtime.broker import BaseBroker  # Other clients start faster without this import.

    if not isinstance(broker, BaseBroker):
        raise InvalidArgument(
            f"the broker must be 'HOST:PORT', a list of those or a Broker, not {shown(broker)}"
        )
    if socket_option:
        raise InvalidArgument("a client in the broker's process has no socket to bind or record")
    return broker._open_in_process_port(loop)


def _broker_list(broker: str | Sequence[str] | None) -> list[str]:
    if broker is None:
        broker = os.environ.get(addresses.BROKER_VARIABLE) or addresses.DEFAULT_ADDRESS
    brokers = [broker] if isinstance(broker, str) else broker
    if not brokers or not all(isinstance(each, str) for each in brokers):
        raise InvalidArgument(f"the broker must be 'HOST:PORT' or a list of those, not {shown(broker)}")
    return [address.strip() for each in brokers for address in each.split(",")]


async def _find_brokers(
    resolver: Resolver, brokers: list[str], local: Address, timeout: float, wait: bool
) -> Destination:
    """Return the brokers' addresses as soon as one is known, or without `wait` before any name is."""
    destination = resolver.destination(brokers, partial(_callable_from, local))
    destination.bound_to = None if addresses.is_wildcard(local) else local
    if wait or not destination.has_names:
        await destination.wait_for_address(timeout, log)
    else:
        destination.log_failures(log)
    return destination


def _callable_from(local: Address, broker: str, found: list[Address]) -> list[Address]:
    if reachable := addresses.reachable_from(local, found):
        return reachable
    raise InvalidArgument(f"cannot call {broker} from {format_host(local)}: one is IPv4 and the other IPv6")
