"""Durable subscriptions through the public interface, on a real store."""

import sqlite3
from contextlib import suppress

import anyio
import pytest

from pubsub_udp.errors import BrokerUnreachable, Refused, StoreError, Unconfirmed
from pubsub_udp.store.database import Database
from tests.runtime.clients import both_loops, every_client

END = b"end"


def storing(api, folder):
    return api.Broker("127.0.0.1:0", store=folder)


async def fill(api, broker, count=5):
    async with api.connect(broker.address) as client:
        await (await client.subscribe("t", durable="d")).aclose()
        for number in range(count):
            await client.publish("t", str(number))


async def rest(api, broker):
    found = []
    async with api.connect(broker.address) as client:
        await client.publish("t", END)
        async for message in await client.subscribe("t", durable="d"):
            if message.payload == END:
                break
            found.append(int(message.payload))
    return found


@every_client
async def test_a_backlog_outlives_its_broker_and_can_be_listed_and_deleted(api, tmp_path):
    async with storing(api, tmp_path) as broker:
        await fill(api, broker)
    async with storing(api, tmp_path) as broker, api.connect(broker) as client:
        assert [(row["name"], row["unread"]) for row in await client.durables()] == [("d", 5)]
        assert await rest(api, broker) == [0, 1, 2, 3, 4]
        await client.delete_durable("d")
    async with storing(api, tmp_path) as broker:
        assert broker.status()["durable"] == []


@pytest.mark.parametrize("has_own_block", [True, False])
@pytest.mark.parametrize(("ending", "left"), [("clean", [3, 4]), ("error", [2, 3, 4]), ("cancel", [2, 3, 4])])
@both_loops
async def test_only_a_clean_ending_consumes_the_message_in_hand(api, tmp_path, has_own_block, ending, left):
    async def take_three(subscription):
        for _ in range(3):
            await anext(subscription)
        if ending == "error":
            raise KeyError
        if ending == "cancel":
            scope.cancel()
            await anyio.sleep_forever()

    async with storing(api, tmp_path) as broker:
        await fill(api, broker)
        with suppress(KeyError), anyio.CancelScope() as scope:
            async with api.connect(broker.address) as client:
                subscription = await client.subscribe("t", durable="d")
                if has_own_block:
                    async with subscription:
                        await take_three(subscription)
                else:
                    await take_three(subscription)
        assert await rest(api, broker) == left


@every_client
async def test_the_applications_error_is_not_hidden_when_the_broker_has_gone(api, tmp_path):
    async def run_broker(task_status):
        async with storing(api, tmp_path) as broker:
            task_status.started(broker)
            await stop.wait()
        stopped.set()

    stop, stopped = anyio.Event(), anyio.Event()
    async with anyio.create_task_group() as tasks:
        broker = await tasks.start(run_broker)
        await fill(api, broker)
        with pytest.raises(KeyError):
            async with (
                api.connect(broker.address, timeout=2) as client,
                await client.subscribe("t", durable="d") as subscription,
            ):
                await anext(subscription)
                stop.set()
                await stopped.wait()
                await anext(subscription)
                raise KeyError


@every_client
async def test_a_second_broker_on_the_folder_is_refused(api, tmp_path):
    async with storing(api, tmp_path) as broker:
        with pytest.raises(StoreError, match="another broker"):
            async with storing(api, tmp_path):
                pass
        await fill(api, broker)


@every_client
async def test_a_broker_without_a_store_says_what_it_lacks(api, broker):
    async with api.connect(broker) as client:
        with pytest.raises(Refused, match="--store"):
            await client.subscribe("t", durable="d")


@both_loops
async def test_an_io_error_is_told_to_publishers_and_requests_and_then_overcome(api, tmp_path, monkeypatch):
    def fail(self, changes):
        raise sqlite3.OperationalError("disk I/O error")

    async with storing(api, tmp_path) as broker:
        await fill(api, broker, 0)
        async with api.connect(broker, timeout=1) as client:
            with monkeypatch.context() as patch:
                patch.setattr(Database, "write", fail)
                with pytest.raises(BrokerUnreachable, match="disk I/O error"):
                    await client.create_topic("u")
                await client.publish("t", "7")
                with pytest.raises(Unconfirmed, match="disk I/O error"):
                    await client.flush()
            while broker.status()["store"]["problem"] or not broker.status()["durable"][0]["unread"]:
                await anyio.sleep(0.05)
        assert await rest(api, broker) == [7]
