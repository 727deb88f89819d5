"""Groups, manual acknowledgement and dead letters, from the public calls to a real broker."""

import anyio
import pytest

import pubsub_udp
from tests.runtime.clients import both_loops, every_client, take, until
from tests.traffic import numbered


@every_client
async def test_each_message_goes_to_one_member_of_a_group(api, broker):
    shares = [], []

    async def work(subscription, share):
        async for message in subscription:
            share.append(message.payload)
            await until(lambda: all(shares))  # While this member is busy, the other gets its turn.

    async with anyio.create_task_group() as tasks, api.connect(broker) as one, api.connect(broker) as other:
        tasks.start_soon(work, await one.subscribe("t", group="g"), shares[0])
        tasks.start_soon(work, await other.subscribe("$share/g/t"), shares[1])
        for payload in numbered(50):
            await one.publish("t", payload)
        await until(lambda: sum(map(len, shares)) >= 50)
    assert sorted(shares[0] + shares[1]) == sorted(numbered(50)) and all(shares)


@every_client
async def test_an_acknowledgement_from_another_thread_is_sent_while_the_client_is_idle(api, broker):
    async with api.connect(broker, keepalive=600) as client:
        subscription = await client.subscribe("t", ack="manual", max_unacked=1, ack_timeout=600)
        await client.publish("t", b"1")
        await client.publish("t", b"2")
        first = await anext(subscription)
        await client.flush()
        with pytest.raises(api.Empty):
            subscription.receive_nowait()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.to_thread.run_sync, first.ack)
            second = await anext(subscription)
    assert (first.payload, second.payload) == (b"1", b"2")
    second.ack()  # It is too late, which is no error.


@every_client
async def test_only_what_a_worker_has_not_acknowledged_goes_to_the_next(api, tmp_path):
    options = {"durable": "writers", "group": "writers", "ack": "manual"}
    async with api.Broker("127.0.0.1:0", store=tmp_path) as broker:
        with pytest.raises(KeyError):
            async with api.connect(broker) as client:
                subscription = await client.subscribe("t", **options)
                for payload in (b"1", b"2", b"3"):
                    await client.publish("t", payload)
                first, unacknowledged, third = [await anext(subscription) for _ in range(3)]
                third.ack()
                first.ack()
                raise KeyError
        async with api.connect(broker) as client, await client.subscribe("t", **options) as subscription:
            again = await anext(subscription)
            await client.publish("t", b"4")
            assert (again.id, again.deliveries) == (unacknowledged.id, 2)
            assert await take(subscription, 1) == [b"4"]


@every_client
async def test_a_message_that_keeps_failing_goes_to_the_dead_letter_topic(api, broker):
    async with api.connect(broker) as client:
        dead = await client.subscribe("dead")
        subscription = await client.subscribe("t", ack="manual", dead_letter="dead", max_deliveries=2)
        await client.publish("t", b"poison", attributes={"n": 1})
        for count in (1, 2):
            message = await anext(subscription)
            assert message.deliveries == count
            message.nak()
        await client.publish("t", b"fine")
        assert await take(subscription, 1) == [b"fine"]
        letter = await anext(dead)
    assert (letter.payload, letter.attributes["n"]) == (b"poison", 1)
    assert (letter.attributes["dead_letter_id"], letter.attributes["dead_letter_deliveries"]) == (
        message.id,
        2,
    )


@every_client
async def test_a_message_of_a_plain_subscription_says_that_it_needs_no_acknowledgement(api, broker):
    async with api.connect(broker) as client, await client.subscribe("t") as subscription:
        await client.publish("t", b"x")
        with pytest.raises(pubsub_udp.InvalidArgument, match="ack='manual'"):
            (await anext(subscription)).ack()


@both_loops
async def test_a_message_whose_task_is_cancelled_comes_again_though_the_block_ends_well(api, broker):
    async def work(subscription):
        async for message in subscription:
            taken.append(message)
            await anyio.sleep_forever()

    taken = []
    async with api.connect(broker) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(work, await client.subscribe("t", group="g"))
        await client.publish("t", b"1")
        await until(lambda: taken)
        tasks.cancel_scope.cancel()
    async with api.connect(broker) as client:
        again = await anext(await client.subscribe("t", group="g"))
    assert (again.id, again.deliveries) == (taken[0].id, 2)
