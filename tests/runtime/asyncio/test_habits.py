"""The client and the broker fit the ways of asyncio and uvloop."""

import asyncio
import gc
import logging
import signal
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, suppress
from functools import partial, wraps

import anyio
import pytest
import trio
import uvloop

import pubsub_udp
from pubsub_udp import aio
from tests.processes import PATIENCE, free_address
from tests.runtime.clients import take, until
from tests.traffic import numbered


def on_asyncio_and_uvloop(test):
    """The test must leave no task behind, and give the loop nothing to complain of."""

    async def checked(fixtures):
        complaints = []
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: complaints.append(context))
        async with asyncio.timeout(PATIENCE):
            await test(**fixtures)
        gc.collect(1)
        assert (complaints, asyncio.all_tasks()) == ([], {asyncio.current_task()})
        assert not asyncio.current_task().cancelling()

    @wraps(test)
    def plain(**fixtures):
        for run in (asyncio.run, uvloop.run):
            run(checked(fixtures))

    return plain


def new_broker(**options):
    return aio.Broker("127.0.0.1:0", **options)


async def cancelled_after(turns, call):
    """Returns the call's result, or None if the cancellation came in time."""
    task = asyncio.ensure_future(call)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else [task.result()]


@on_asyncio_and_uvloop
async def test_neither_client_nor_broker_has_a_thread_or_a_lasting_task():
    threads = set(threading.enumerate())
    async with new_broker() as broker, aio.connect(broker.address) as client:
        subscription = await client.subscribe("t")
        await client.publish("t", b"x")
        assert await take(subscription, 1) == [b"x"]
        assert set(threading.enumerate()) <= threads and len(asyncio.all_tasks()) == 1


@on_asyncio_and_uvloop
async def test_a_receive_that_is_cancelled_at_any_moment_loses_nothing():
    async with new_broker() as broker, aio.connect(broker) as client:
        for options in ({}, {"group": "g"}):
            received, cancellations = [], 0
            async with await client.subscribe("t", **options) as subscription:
                for turns in range(12):
                    await client.publish("t", b"%d" % turns)
                    if result := await cancelled_after(turns, anext(subscription)):
                        received.append(result[0].payload)
                    else:
                        cancellations += 1
                        received += await take(subscription, 1)
            assert received == [b"%d" % turns for turns in range(12)] and 1 < cancellations < 12


@on_asyncio_and_uvloop
async def test_time_outs_around_a_receive_are_asyncios_own():
    async with new_broker() as broker, aio.connect(broker.address) as client:
        subscription = await client.subscribe("t")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(subscription), 0.01)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await anext(subscription)
        await client.publish("t", b"x")
        assert await take(subscription, 1) == [b"x"]


@on_asyncio_and_uvloop
async def test_a_publish_is_cancelled_or_has_published_but_never_both():
    async with new_broker() as broker, aio.connect(broker) as client:
        subscription, sent = await client.subscribe("t"), []
        for turns in range(5):
            await asyncio.sleep(0.005)  # After a pause, `publish` lets other tasks run.
            if await cancelled_after(turns, client.publish("t", b"%d" % turns)):
                sent.append(b"%d" % turns)
        await client.publish("t", b"end")
        assert await take(subscription, len(sent) + 1) == [*sent, b"end"] and 0 < len(sent) < 4


@on_asyncio_and_uvloop
async def test_a_publish_that_times_out_at_a_full_window_has_published_nothing():
    address, count = free_address(), 0
    async with aio.connect(address, wait=False) as client:
        with suppress(asyncio.QueueFull):
            while True:
                client.publish_nowait("t", bytes(1 << 20))
                count += 1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.publish("t", b"late"), 0.01)
        async with aio.Broker(address) as broker:  # The loop must still watch a socket that had ICMP errors.
            await client.flush()
            assert broker.status()["topics"][0]["published"] == count


@on_asyncio_and_uvloop
async def test_a_datagram_is_read_without_a_timer_after_icmp_errors():
    address = free_address()
    async with aio.connect(address, wait=False, keepalive=600) as client:
        with pytest.raises(pubsub_udp.BrokerUnreachable, match="nothing listens there"):
            await client.wait_connected(0.05)
        async with aio.Broker(address) as broker, aio.connect(broker) as other:
            subscription = await client.subscribe("t")
            await until(lambda: client._node.deadline() > pubsub_udp.clock.monotonic() + 500)
            client._driver._set_alarm(600)
            await other.publish("t", b"x")
            assert await take(subscription, 1) == [b"x"]


@on_asyncio_and_uvloop
async def test_one_task_enters_the_blocks_and_another_leaves_them(tmp_path):
    async def start():
        broker = await stack.enter_async_context(new_broker(store=tmp_path))
        return broker, await stack.enter_async_context(aio.connect(broker.address))

    stack = AsyncExitStack()
    broker, client = await asyncio.create_task(start())
    before = sum(row["published"] for row in broker.status()["topics"])
    await client.publish("t", b"x")
    await asyncio.create_task(stack.aclose())
    assert (broker.status()["topics"][0]["published"] - before, broker.status()["clients"]) == (1, [])


@on_asyncio_and_uvloop
async def test_a_program_that_cancels_all_other_tasks_can_still_flush():
    async with new_broker() as broker, aio.connect(broker.address) as client:
        serving = await client.start_serving("c", asyncio.sleep)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        for payload in numbered(100):
            await client.publish("t", payload)
    assert serving.cancelled() and broker.status()["topics"][0]["published"] == 100


@on_asyncio_and_uvloop
async def test_a_client_that_is_cancelled_again_and_again_still_says_goodbye():
    async def use():
        async with aio.connect(broker.address) as client:
            await client.subscribe("t", group="g")
            await asyncio.Event().wait()

    async with new_broker() as broker:
        task = asyncio.create_task(use())
        await until(lambda: broker.status()["subscriptions"])
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled() and broker.status()["clients"] == []


@on_asyncio_and_uvloop
async def test_a_start_that_is_cancelled_at_any_moment_leaves_the_port_and_the_store_free(tmp_path):
    async def use():
        async with aio.Broker(address, store=tmp_path), aio.connect(address):
            pass

    address = free_address()
    for turns in (1, 2, 3, 30):
        await cancelled_after(turns, use())
    await use()


@on_asyncio_and_uvloop
async def test_an_error_in_a_callback_stops_the_client_and_comes_out_of_the_block(caplog):
    def on_gap(gap):
        raise KeyError("mine")

    async with new_broker() as broker, aio.connect(broker) as admin:
        await admin.create_topic("t")
        with pytest.raises(KeyError, match="mine"):
            async with aio.connect(broker.address) as client:
                subscription = await client.subscribe("t", on_gap=on_gap)
                await admin.drop_topic("t")
                with pytest.raises(pubsub_udp.PubSubError, match="stopped by KeyError"):
                    await anext(subscription)
        assert [row["name"] for row in broker.status()["clients"]] == [admin.name]
    assert caplog.records[-1].levelno == logging.ERROR


@on_asyncio_and_uvloop
async def test_start_serving_raises_why_it_cannot_start_and_its_task_ends_with_the_client():
    async with new_broker() as broker, aio.connect(broker) as client:
        task = await client.start_serving("echo", partial(asyncio.sleep, 0))
        assert await client.request("echo", b"x") == b"x"
        with pytest.raises(pubsub_udp.InvalidArgument, match="already serves"):
            await client.start_serving("echo", asyncio.sleep)
    assert task.result() is None


@pytest.mark.parametrize(
    ("run", "module", "cure"),
    [
        (partial(anyio.run, backend="asyncio"), pubsub_udp, "from pubsub_udp import aio"),
        (trio.run, aio, "under trio, use pubsub_udp.connect"),
    ],
)
def test_the_wrong_event_loop_is_told_the_cure(run, module, cure):
    for block in (module.connect(free_address()), module.Broker("127.0.0.1:0")):
        with pytest.raises(pubsub_udp.InvalidArgument, match=cure):
            run(block.__aenter__)


def test_ctrl_c_ends_a_program_without_trio_and_says_goodbye(cli):
    broker = cli.broker("-v")
    script = f"""
import asyncio, signal, sys
from pubsub_udp import aio

async def main():
    async with aio.Broker("127.0.0.1:0"), aio.connect({broker.address!r}, name="script") as client:
        await client.start_serving("c", asyncio.sleep)
        subscription = await client.subscribe("t")
        print("trio" in sys.modules, flush=True)
        await anext(subscription)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
try:
    asyncio.run(main(), debug=False)
except KeyboardInterrupt:
    print("interrupted")
"""
    command = [sys.executable, "-W", "error", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"False\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == (b"interrupted\n", b"")
    broker.said("'script' departed: closed")
