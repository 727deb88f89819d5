"""Open a client, and closes it so that nothing is lost in silence."""

import inspect
import logging
import math
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from random import SystemRandom
from typing import TYPE_CHECKING, Final

import trio

from pubsub_udp.arguments import check_flag, check_number, check_path, check_text, shown
from pubsub_udp.client.checks import Payload, as_bytes
from pubsub_udp.client.consumer import Consumer
from pubsub_udp.client.groups.consumer import GroupConsumer
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.node import ClientNode
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime import addresses
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.rotation import rotation_of
from pubsub_udp.runtime.trio.client import Client
from pubsub_udp.runtime.trio.client_runner import ClientRunner
from pubsub_udp.runtime.trio.durable import report_consumed
from pubsub_udp.runtime.trio.in_process import BROKER_ADDRESS, InProcessPort
from pubsub_udp.runtime.trio.lifetime import in_background, open_socket, rotating_capture
from pubsub_udp.runtime.trio.lookup import resolve
from pubsub_udp.runtime.trio.resolver import Resolver, open_resolver
from pubsub_udp.runtime.trio.udp import TrioUdpSocket
from pubsub_udp.runtime.udp import SOCKET_BUFFER, check_receive_buffer
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.link_options import DEFAULT_KEEPALIVE
from pubsub_udp.transport.node import Address, format_host
from pubsub_udp.wire.header import MAX_DATAGRAM

if TYPE_CHECKING:
    from pubsub_udp.broker.keys import Key
    from pubsub_udp.runtime.trio.broker import Broker

log = logging.getLogger("pubsub_udp")

CLOSE_WAIT: Final = 2.0


@asynccontextmanager
async def connect(
    broker: "str | Sequence[str] | Broker | None" = None,
    *,
    name: str | None = None,
    bind: str | None = None,
    mtu: int = MAX_DATAGRAM,
    keepalive: float = DEFAULT_KEEPALIVE,
    link: str = "default",
    repair: str | None = None,
    timeout: float | None = 10.0,
    nice: int = 0,
    will_topic: str | None = None,
    will_payload: Payload | None = None,
    on_ack: Callable[[Acknowledgement], object] | None = None,
    key_file: FilePath | None = None,
    classic: bool = False,
    pcap: FilePath | None = None,
    pcap_seconds: float | None = None,
    pcap_size: int | str | None = None,
    pcap_files: int | None = None,
    receive_buffer: int = SOCKET_BUFFER,
    offload: bool = True,
) -> AsyncIterator[Client]:
    """Connect to the first of the brokers that answers, and reconnects for as long as the block runs.

    Leaving the block normally waits for confirmation, as `flush` does.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    timeout = math.inf if timeout is None else timeout
    _check_keywords(timeout, bind, on_ack, key_file, pcap, classic, offload, receive_buffer)
    rotation = rotation_of(pcap, pcap_seconds, pcap_size, pcap_files)
    random = SystemRandom()
    key = None if key_file is None else _read_key(key_file, classic)
    if name is None:
        allowed = key.names[0] if key and key.names and "*" not in key.names else "client-*"
        name = allowed.replace("*", f"{random.getrandbits(48):012x}")
    settings = ClientSettings(
        name=name,
        mtu=mtu,
        keepalive=keepalive,
        link=link,
        repair=repair,
        nice=nice,
        secret=key.secret if key else None,
    )
    if classic and (link != "default" or repair not in (None, "off")):
        raise InvalidArgument(
            "the classic dialect has neither --link metered nor --repair; leave out --classic"
        )
    if will_payload is not None and will_topic is None:
        raise InvalidArgument("a last will needs a topic: --will-topic (will_topic=)")
    async with AsyncExitStack() as stack:
        resolver = await stack.enter_async_context(open_resolver())
        port: TrioUdpSocket | InProcessPort
        broker = getattr(broker, "_ring_address", None) or broker
        if broker is None or isinstance(broker, str | list | tuple):
            brokers = _broker_list(broker)
            local, destination = await _plan_route(resolver, brokers, bind, timeout)
            port = stack.enter_context(open_socket(local, pcap, receive_buffer, offload, rotation))
            await stack.enter_async_context(rotating_capture(port, rotation))
        else:
            port = stack.enter_context(closing(_open_in_process_port(broker, bind or pcap)))
            brokers, destination = ["this process"], Destination([BROKER_ADDRESS])
        node: ClientNode
        if classic:
            # Other clients start faster without this import.
            from pubsub_udp.client.classic import ClassicClient

            node = ClassicClient(settings, destination, random, log)
        else:
            node = WindowedClient(settings, destination, port.window, random, log)
        node.on_ack = on_ack
        if nice:
            node.windowed("nice")
        runner = ClientRunner(node, port, " or ".join(brokers), timeout)
        resolver.on_answer = runner.driver.wake
        async with _running(runner):
            if will_topic is not None:
                will = node.windowed("last will").leave_will(
                    will_topic, as_bytes(b"" if will_payload is None else will_payload), monotonic()
                )
                await runner.succeed(will, will_topic)
            yield Client(name, runner)


@asynccontextmanager
async def _running(runner: ClientRunner) -> AsyncIterator[None]:
    publisher, failed = runner.node.publisher, False
    try:
        async with in_background(runner.driver.run):
            await runner.connected()
            yield
            if runner.is_inherited:
                return
            while not publisher.is_settled:  # Other tasks may publish while this one waits.
                await runner.confirmed(publisher.mark())
            for consumer in _consumers(runner):
                consumer.on_done(monotonic())
                await report_consumed(runner, consumer)
    except Exception:
        failed = True
        raise
    finally:
        if not runner.is_inherited:  # A forked child's CLOSE would end its parent's session.
            await _close_session(runner, failed)


async def _close_session(runner: ClientRunner, failed: bool) -> None:
    for consumer in _consumers(runner):
        consumer.leave(monotonic())
    # The shield lets this run after Ctrl-C too.
    with trio.CancelScope(relative_deadline=CLOSE_WAIT, shield=True):
        await runner.driver.run(
            until=lambda: not runner.node.is_connected or not any(each.request for each in _consumers(runner))
        )
    await runner.close(CLOSE_WAIT, failed)


def _check_keywords(
    timeout: float,
    bind: object,
    on_ack: object,
    key_file: object,
    pcap: object,
    classic: object,
    offload: object,
    receive_buffer: int,
) -> None:
    """Check the keywords that `ClientSettings` does not hold, before any of them opens a file or socket."""
    check_number("timeout", timeout)
    if timeout <= 0:
        raise InvalidArgument(f"timeout must be above 0 seconds, or None for no limit, not {timeout}")
    if bind is not None:
        check_text("bind", bind)
    if inspect.iscoroutinefunction(on_ack) or not (on_ack is None or callable(on_ack)):
        raise InvalidArgument(f"on_ack must be a plain function, not {shown(on_ack)}")
    for name, path in (("key_file", key_file), ("pcap", pcap)):
        if path is not None:
            check_path(name, path)
    check_flag("classic", classic)
    check_flag("offload", offload)
    check_number("receive_buffer", receive_buffer)
    check_receive_buffer(receive_buffer)


def _read_key(path: FilePath, classic: bool) -> "Key":
    # A client without a key starts faster without this import.
    from pubsub_udp.runtime.key_files import read_key

    if classic:
        raise InvalidArgument("the classic dialect has no keys; leave out --classic or --key-file")
    return read_key(path)


def _consumers(runner: ClientRunner) -> list[Consumer | GroupConsumer]:
    return [each.consumer for each in runner.node.subscriber.subscriptions.values() if each.consumer]


def _open_in_process_port(broker: object, socket_option: object) -> InProcessPort:
    from pubsub_udp.runtime.trio.broker import Broker  # Other clients start faster without this import.

    if not isinstance(broker, Broker):
        raise InvalidArgument(
            f"the broker must be 'HOST:PORT', a list of those or a Broker, not {shown(broker)}"
        )
    if socket_option:
        raise InvalidArgument("a client in the broker's process has no socket to bind or record")
    return broker._open_in_process_port()


def _broker_list(broker: str | Sequence[str] | None) -> list[str]:
    if broker is None:
        broker = os.environ.get(addresses.BROKER_VARIABLE) or addresses.DEFAULT_ADDRESS
    brokers = [broker] if isinstance(broker, str) else broker
    if not brokers or not all(isinstance(each, str) for each in brokers):
        raise InvalidArgument(f"the broker must be 'HOST:PORT' or a list of those, not {shown(broker)}")
    return [address.strip() for each in brokers for address in each.split(",")]


async def _plan_route(
    resolver: Resolver, brokers: list[str], bind: str | None, timeout: float
) -> tuple[Address, Destination]:
    """Return the address to bind, and the brokers' addresses as soon as one of them is known."""
    local = (await resolve(bind, 0))[0] if bind else addresses.wildcard_for(brokers)
    destination = resolver.destination(brokers, partial(_callable_from, local))
    destination.bound_to = None if addresses.is_wildcard(local) else local
    await destination.wait_for_address(timeout, log)
    return local, destination


def _callable_from(local: Address, broker: str, found: list[Address]) -> list[Address]:
    if reachable := addresses.reachable_from(local, found):
        return reachable
    raise InvalidArgument(f"cannot call {broker} from {format_host(local)}: one is IPv4 and the other IPv6")
