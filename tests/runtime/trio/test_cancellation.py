"""Every async call of the public API raises `Cancelled` in a cancelled scope, and has no effect."""

import inspect
from contextlib import contextmanager

import pytest
import trio

import pubsub_udp
from pubsub_udp.runtime import client_runner, message_iterator


async def echo(payload):
    return payload


CALLS = {
    "publish": ("t", b"x"),
    "flush": (),
    "advertise": ("t", "a > 1"),
    "unadvertise": ("t",),
    "subscribe": ("t",),
    "create_topic": ("new",),
    "drop_topic": ("t",),
    "topics": (),
    "durables": (),
    "delete_durable": ("d",),
    "status": (),
    "evict": ("other",),
    "request": ("echo",),
    "serve": ("echo", echo),
    "wait_connected": (),
    "wait_stopped": (),
}


@contextmanager
def cancelled():
    with trio.CancelScope() as scope:
        scope.cancel()
        yield
    assert scope.cancelled_caught


@pytest.fixture(autouse=True)
def stay_on_the_fast_paths(monkeypatch):
    for module in (client_runner, message_iterator):
        monkeypatch.setattr(module, "YIELD_INTERVAL", 1000)


def test_the_calls_here_are_all_the_async_calls_of_a_client():
    methods = inspect.getmembers(pubsub_udp.Client, inspect.iscoroutinefunction)
    assert {name for name, _ in methods if not name.startswith("_")} == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
async def test_a_cancelled_call_sends_nothing(broker, name):
    acknowledged = []
    async with pubsub_udp.connect(broker, on_ack=lambda ack: acknowledged.append(ack.kind)) as client:
        await client.publish("t", b"first")
        await client.flush()
        with cancelled():
            await getattr(client, name)(*CALLS[name])
        await client.flush()
        await client.topics()
        assert acknowledged == ["PUBLICATION", "COMMAND"]


async def test_only_the_cancelled_one_of_two_tasks_that_share_a_client_is_stopped(broker):
    async def other():
        with cancelled():
            await client.publish("t", b"cancelled")
        with cancelled():
            await anext(subscription)

    async with pubsub_udp.connect(broker) as client, await client.subscribe("t") as subscription:
        for payload in (b"1", b"2"):
            await client.publish("t", payload)
        assert (await anext(subscription)).payload == b"1"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other)
        await client.publish("t", b"3")
        assert [(await anext(subscription)).payload for _ in range(2)] == [b"2", b"3"]


@pytest.mark.parametrize("same_batch", [True, False])
async def test_a_cancelled_anext_takes_no_message(broker, same_batch):
    async with pubsub_udp.connect(broker) as client, await client.subscribe("t") as subscription:
        for payload in (b"1", b"2"):
            client.publish_nowait("t", payload)
            if not same_batch:
                await client.flush()
        await client.flush()
        assert (await anext(subscription)).payload == b"1"
        with cancelled():
            await anext(subscription)
        assert (await anext(subscription)).payload == b"2"


async def test_a_cancelled_anext_does_not_consume_the_durable_message_in_hand(tmp_path):
    async with (
        pubsub_udp.Broker("127.0.0.1:0", store=tmp_path) as broker,
        pubsub_udp.connect(broker) as client,
    ):
        with trio.CancelScope() as scope:
            async with await client.subscribe("t", durable="d") as subscription:
                await client.publish("t", b"in hand")
                await anext(subscription)
                scope.cancel()
                await anext(subscription)
        await client.publish("t", b"later")
        async with await client.subscribe("t", durable="d") as subscription:
            assert (await anext(subscription)).payload == b"in hand"


async def test_a_cancelled_aclose_still_closes(broker):
    async with pubsub_udp.connect(broker) as client:
        subscription = await client.subscribe("t")
        with cancelled():
            await subscription.aclose()
        assert [message async for message in subscription] == []


async def test_a_cancelled_connect_does_not_replace_the_client_of_that_name(broker):
    async with pubsub_udp.connect(broker, name="c") as client:
        with cancelled():
            async with pubsub_udp.connect(broker, name="c"):
                pass
        assert await client.topics() == []


async def test_a_cancelled_start_of_a_broker_or_client_writes_no_file(broker, tmp_path):
    with cancelled():
        async with pubsub_udp.Broker("127.0.0.1:0", pcap=tmp_path / "b.pcap", store=tmp_path / "store"):
            pass
    with cancelled():
        async with pubsub_udp.connect(broker.address, pcap=tmp_path / "c.pcap"):
            pass
    assert list(tmp_path.iterdir()) == []
