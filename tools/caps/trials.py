"""Each trial takes a broker right up to one counted limit, and then beyond it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial
from time import monotonic
from typing import Final, NamedTuple

import pubsub_udp
from pubsub_udp.client.outcomes import explain, explain_close
from pubsub_udp.transport.node import Transmit
from pubsub_udp.transport.records import cost
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Close, Code, Outcome, Request
from pubsub_udp.wire.handshake import Routing
from pubsub_udp.wire.header import MAX_MESSAGE, MIN_DATAGRAM_LIMIT, Kind
from pubsub_udp.wire.runs import MAX_RUN
from tools.broker_processes import MIB, require
from tools.caps.raw_clients import RawClient, RawClientPool

EXCESS: Final = 500  # This many go at once, so that a refusal that scans a full table shows as slow.
IN_FLIGHT: Final = 2000  # requests
CALLING: Final = 100  # handshakes
SHARE: Final = 50_000  # of a limit on the whole broker, for one client


class Environment(NamedTuple):
    address: str
    pool: RawClientPool
    stack: AsyncExitStack  # keeps the broker at its limit until it has been examined

    async def client(self) -> pubsub_udp.Client:
        return await self.stack.enter_async_context(pubsub_udp.connect(self.address, keepalive=60))


class Result(NamedTuple):
    met: int | None  # what the counter has to show, if that is known exactly
    wait: float  # for all the answers beyond the limit
    told: str


class Trial(NamedTuple):
    run: Callable[[Environment, int], Awaitable[Result]]  # gets the limit
    memory: int  # MiB of address space
    cpu: int  # seconds
    clue: str = ""  # what the client has to be told, if not the setting's name


def _slices(total: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, total)) for start in range(0, total, size))


async def _admit(pool: RawClientPool, count: int) -> list[RawClient]:
    raw_clients: list[RawClient] = []
    for part in _slices(count, CALLING):
        raw_clients += (RawClient(pool) for _ in part)
        await pool.call(raw_clients[part.start :])
    require(
        all(raw_client.dialer.connection for raw_client in raw_clients),
        "a client within the limit was refused",
    )
    return raw_clients


async def _ask(pool: RawClientPool, raw_client: RawClient, requests: list[Request]) -> list[Outcome]:
    raw_client.outcomes = []
    for part in _slices(len(requests), IN_FLIGHT // 4):
        for number in part:
            raw_client.ask(requests[number])
        pool.wake([raw_client])
        await pool.until(partial(raw_client.has_outcomes, part.stop - IN_FLIGHT))
    await pool.until(partial(raw_client.has_outcomes, len(requests)))
    return raw_client.outcomes


async def _fill(pool: RawClientPool, raw_client: RawClient, requests: list[Request]) -> None:
    refused = [each for each in await _ask(pool, raw_client, requests) if each.code != Code.OK]
    require(not refused, f"a request within the limit was refused: {refused[:1]}")


async def _exceed(pool: RawClientPool, raw_client: RawClient, requests: list[Request]) -> Result:
    start = monotonic()
    outcomes = await _ask(pool, raw_client, requests)
    require(all(each.code == Code.LIMIT for each in outcomes), "a request over the limit was not refused")
    return Result(len(requests), monotonic() - start, str(explain(outcomes[-1], "it")))


async def of_one_client(make: Callable[[int], Request], environment: Environment, limit: int) -> Result:
    (raw_client,) = await _admit(environment.pool, 1)
    await _fill(environment.pool, raw_client, list(map(make, range(limit))))
    return await _exceed(environment.pool, raw_client, list(map(make, range(limit, limit + EXCESS))))


async def of_all_clients(make: Callable[[int], Request], environment: Environment, limit: int) -> Result:
    for part in _slices(limit, SHARE):
        await _fill(environment.pool, (await _admit(environment.pool, 1))[0], list(map(make, part)))
    return await _exceed(
        environment.pool,
        (await _admit(environment.pool, 1))[0],
        list(map(make, range(limit, limit + EXCESS))),
    )


async def topics(environment: Environment, limit: int) -> Result:
    return await of_all_clients(_creation, environment, limit - 1)  # The healthy client has one.


def _creation(number: int) -> Request:
    return control.Creation(f"t{number}")


def _subscription(number: int, where: str = "", durable: str = "") -> Request:
    return control.Subscribe(0, number, [f"t{number}/#"], where=where, durable=durable)


async def filter_length(environment: Environment, limit: int) -> Result:
    def of_length(length: int, first: int) -> list[Request]:
        return [
            _subscription(n, f"a = '{n}".ljust(length - 1, "x") + "'") for n in range(first, first + EXCESS)
        ]

    (raw_client,) = await _admit(environment.pool, 1)
    await _fill(environment.pool, raw_client, of_length(limit, 0))
    return await _exceed(environment.pool, raw_client, of_length(limit + 1, EXCESS))


def _refusals(raw_clients: list[RawClient], start: float) -> Result:
    refusals = [refusal for raw_client in raw_clients if (refusal := raw_client.dialer.last_refusal)]
    require(bool(refusals), "no handshake was refused")
    return Result(len(refusals), monotonic() - start, str(explain_close(Close(refusals[-1].code), "")))


async def _turn_away(pool: RawClientPool, raw_clients: list[RawClient]) -> Result:
    start = monotonic()
    await pool.call(raw_clients)
    require(
        not any(raw_client.dialer.connection for raw_client in raw_clients),
        "a call over the limit was accepted",
    )
    return _refusals(raw_clients, start)


async def clients(environment: Environment, limit: int) -> Result:
    leaver, *_ = await _admit(environment.pool, limit)
    result = await _turn_away(environment.pool, [RawClient(environment.pool) for _ in range(CALLING)])
    leaver.dialer.close(Code.OK, monotonic())  # This makes room for the healthy client.
    environment.pool.wake([leaver])
    await environment.pool.until(lambda: leaver.dialer.finished)
    return result


async def peers(environment: Environment, limit: int) -> Result:
    """They take in what the broker says, and say nothing. Each has a socket, or it would replace the last."""
    for _ in range(limit):
        own = await environment.stack.enter_async_context(RawClientPool.open(environment.address))
        await own.call([raw_client := RawClient(own, Routing.ADVERTISE)])
        require(raw_client.dialer.connection is not None, "a link within the limit was refused")
    return await _turn_away(
        environment.pool, [RawClient(environment.pool, Routing.ADVERTISE) for _ in range(CALLING)]
    )


async def handshakes(environment: Environment, limit: int) -> Result:
    """All fetch their cookies first, and then call at once. A steady stream would be too slow."""
    raw_clients = [RawClient(environment.pool, mtu=MIN_DATAGRAM_LIMIT) for _ in range(limit * 3 // 2)]
    for part in _slices(len(raw_clients), CALLING):
        group = raw_clients[part.start : part.stop]
        for raw_client in group:
            raw_client.is_mute = True
            environment.pool.socket.send(environment.pool.transmits_of(raw_client))
        await environment.pool.until(partial(_have_heard, group))
    calls = [transmit for raw_client in raw_clients for transmit in environment.pool.transmits_of(raw_client)]
    # As runs, which take less of the broker's socket buffer.
    runs = [b"".join(calls[each].data for each in part) for part in _slices(len(calls), MAX_RUN)]
    start = monotonic()
    environment.pool.socket.send(Transmit(run, MIN_DATAGRAM_LIMIT, calls[0].path) for run in runs)
    await environment.pool.call(raw_clients)
    result = _refusals(raw_clients, start)
    require(
        sum(bool(raw_client.dialer.connection) for raw_client in raw_clients) >= limit,
        "too few were accepted",
    )
    return result


def _have_heard(raw_clients: list[RawClient]) -> bool:
    return all(raw_client.has_heard for raw_client in raw_clients)


async def streams(environment: Environment, limit: int) -> Result:
    async def publish(client: pubsub_udp.Client, count: int) -> None:
        for part in _slices(count, IN_FLIGHT):
            for number in part:
                client.publish_nowait(f"t{number}", b"")
            await client.flush()

    for part in _slices(limit, SHARE):
        await publish(await environment.client(), len(part))
    last, start = await environment.client(), monotonic()
    await publish(last, EXCESS)
    return Result(EXCESS, monotonic() - start, "all were confirmed")


async def reassembly(environment: Environment, limit: int) -> Result:
    """Each client begins a record of the largest size, and falls silent."""
    body, excess = bytes(MAX_MESSAGE), 8
    raw_clients = await _admit(environment.pool, limit // cost(MAX_MESSAGE) + excess)
    connections = [raw_client.connection for raw_client in raw_clients]

    async def begin(raw_client: RawClient) -> None:
        raw_client.is_mute, raw_client.has_heard = True, False
        raw_client.connection.send_control(Kind.COMMAND, body, monotonic())
        environment.pool.socket.send(environment.pool.transmits_of(raw_client)[:1])
        await environment.pool.until(lambda: raw_client.has_heard)

    def closes() -> list[Close]:
        return [each.closed_by_peer for each in connections if each.closed_by_peer]

    for raw_client in raw_clients[:-excess]:
        await begin(raw_client)
    require(not closes(), "a connection was closed within the limit")
    start = monotonic()
    for raw_client in raw_clients[-excess:]:
        await begin(raw_client)
    await environment.pool.until(lambda: len(closes()) == excess)
    return Result(excess, monotonic() - start, str(explain_close(closes()[-1], "")))


async def queues(count: int, load: float, environment: Environment, limit: int) -> Result:
    """Each stalled subscription has a topic of its own, so that the queues share no memory."""
    payload, gaps = bytes(MIB // 4), list[pubsub_udp.Gap]()
    rounds, wait, taken = int(load * limit / count / len(payload)), 0.0, 0
    publisher, subscriber = await environment.client(), await environment.client()
    stalled = [
        await subscriber.subscribe(f"t{each}", overflow="drop", on_gap=gaps.append) for each in range(count)
    ]
    for number in range(rounds):
        start = monotonic()
        for each in range(count):
            await publisher.publish(f"t{each}", payload if number < rounds - 1 else b"")
        await publisher.flush()
        wait = max(wait, monotonic() - start)
    for subscription in stalled:
        taken += 1
        while (await anext(subscription)).payload:
            taken += 1
    missed = sum(gap.count or 0 for gap in gaps)
    require(missed > 0 and taken + missed == rounds * count, "received + missed is not what was sent")
    require(taken * len(payload) > 0.9 * limit, "the queues held less than their limit")
    return Result(None, wait, f"{taken * len(payload) // MIB:,} MiB came, and gaps such as: {gaps[0]}")


async def retained(environment: Environment, limit: int) -> Result:
    """Each message has a topic of its own, and a thousand of them would be just over the limit."""
    client, payload = await environment.client(), bytes(limit // 1000)
    for number in range(1000):
        start = monotonic()
        try:
            await client.publish(f"t{number}", payload, retain=True)
            await client.flush()
        except pubsub_udp.Unconfirmed as error:
            require(number * len(payload) > 0.9 * limit, "less than the limit was retained")
            return Result(1, monotonic() - start, str(error))
    return Result(1, 0.0, "nothing was refused")


TRIALS: Final = {
    "max_clients": Trial(clients, 2048, 240, "at a limit"),
    "max_peers": Trial(peers, 1024, 240, "at a limit"),
    "handshake_rate": Trial(handshakes, 512, 30, "at a limit"),
    "max_topics": Trial(topics, 2048, 240),
    "max_client_topics": Trial(partial(of_one_client, _creation), 512, 60),
    "max_subscriptions": Trial(partial(of_one_client, _subscription), 1024, 60),
    "max_advertisements": Trial(
        partial(of_one_client, lambda n: control.Advertise(0, f"t{n}", [""])), 1024, 60
    ),
    "max_commands": Trial(partial(of_one_client, lambda n: control.Service(0, f"c{n}")), 512, 30),
    "max_filter_length": Trial(filter_length, 512, 30),
    "max_durable": Trial(partial(of_all_clients, lambda n: _subscription(n, durable=f"d{n}")), 1536, 120),
    "max_streams": Trial(streams, 1536, 120, "confirmed"),
    "total_reassembly_bytes": Trial(reassembly, 1536, 30, "reassembly"),
    "queue_bytes": Trial(partial(queues, 1, 2.0), 512, 30, "overflow"),
    "total_queue_bytes": Trial(partial(queues, 20, 1.2), 2048, 60, "overflow"),
    "total_retained_bytes": Trial(retained, 2048, 60),
}
