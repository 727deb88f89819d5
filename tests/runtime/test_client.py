import logging
import subprocess
import sys
import time

import anyio
import pytest

import pubsub_udp
from tests.processes import free_address
from tests.runtime.clients import both_loops, every_client, relay_to, take
from tests.traffic import numbered


@every_client
async def test_a_message_has_all_its_fields(api, broker):
    async with api.connect(broker.address, name="probe-7") as client:
        subscription = await client.subscribe("sensors/+/temp")
        before = time.time()
        await client.publish("sensors/a/temp", "21.5 °C", attributes={"celsius": 21.5})
        await client.publish("sensors/a/temp", bytearray())
        await client.flush()
        first, second = await anext(subscription), await anext(subscription)
    assert (first.topic, first.payload, first.attributes) == (
        "sensors/a/temp",
        "21.5 °C".encode(),
        {"celsius": 21.5},
    )
    assert (first.publisher, first.index, first.missed) == ("probe-7", 1, 0)
    assert before - 1 < first.time < time.time() + 1
    assert (second.payload, second.attributes, second.index) == (b"", {}, 2)


@both_loops
async def test_messages_with_and_without_attributes_share_batches(api, broker):
    attributes = [{"n": number, "pad": "x" * number} if number % 7 == 3 else {} for number in range(3000)]
    async with api.connect(broker.address) as client:
        subscription = await client.subscribe("t")
        for each in attributes:
            client.publish_nowait("t", b"x", attributes=each)
        assert [(await anext(subscription)).attributes for _ in attributes] == attributes


@both_loops
async def test_leaving_the_block_waits_for_confirmation(api, broker):
    async with api.connect(broker.address) as client:
        for payload in numbered(5000, 100):
            await client.publish("t", payload)
    assert broker.status()["topics"][0]["published"] == 5000
    assert broker.status()["clients"] == []


@every_client
async def test_topics_are_created_listed_and_dropped(api, broker):
    gaps = []
    async with api.connect(broker.address) as client:
        assert [await client.create_topic("a b"), await client.create_topic("a b")] == [True, False]
        assert await client.topics() == ["a b"]
        await client.subscribe("a b", on_gap=gaps.append)
        await client.drop_topic("a b")
        assert await client.topics() == []
        with pytest.raises(pubsub_udp.NoSuchTopic, match="'a b'"):
            await client.drop_topic("a b")
    assert [gap.reason for gap in gaps] == ["topic dropped"]


@every_client
async def test_closing_a_subscription_unsubscribes_and_ends_its_iteration(api, broker):
    ended = []

    async def consume():
        ended.append([message async for message in subscription])

    async with api.connect(broker.address) as client, anyio.create_task_group() as tasks:
        async with await client.subscribe("t") as subscription:
            tasks.start_soon(consume)
            await anyio.wait_all_tasks_blocked()
        assert broker.status()["subscriptions"] == []
    assert ended == [[]]


@every_client
async def test_a_closed_client_says_so(api, broker):
    async with api.connect(broker.address) as client:
        subscription = await client.subscribe("other")
        await client.publish("t", b"x")
    with pytest.raises(pubsub_udp.Closed):
        await client.publish("t", b"x")
    assert [message async for message in subscription] == []


@every_client
async def test_an_error_in_the_block_comes_out_as_itself(api, broker):
    with pytest.raises(KeyError, match="mine"):
        async with api.Broker("127.0.0.1:0") as inner, api.connect(inner.address):
            raise KeyError("mine")


@pytest.mark.parametrize(
    ("topic", "payload", "error"),
    [
        ("t", bytes(2**24 + 1), pubsub_udp.MessageTooLarge),
        ("t", 5, pubsub_udp.InvalidArgument),
        ("a/#", b"", pubsub_udp.InvalidArgument),
    ],
    ids=["size", "type", "topic"],
)
@every_client
async def test_a_bad_message_is_refused_and_the_client_goes_on(api, broker, topic, payload, error):
    async with api.connect(broker.address) as client:
        subscription = await client.subscribe("#")
        with pytest.raises(error):
            await client.publish(topic, payload)
        await client.publish("t", b"fine")
        assert await take(subscription, 1) == [b"fine"]


@both_loops
async def test_a_full_window_blocks_its_own_topic_only(api, broker):
    async with api.connect(broker.address) as client:
        with pytest.raises(api.Full):
            for _ in range(100):
                client.publish_nowait("big", bytes(1 << 20))
        client.publish_nowait("other", b"x")
        await client.publish("big", b"waits for room")


@both_loops
async def test_a_tight_loop_of_publishing_lets_other_tasks_run(api, broker):
    async with api.connect(broker.address) as client, anyio.create_task_group() as tasks:
        ran = anyio.Event()

        async def other():
            ran.set()

        await client.publish("t", b"")
        tasks.start_soon(other)
        count = 0
        while not ran.is_set():
            await client.publish("t", b"")
            count += 1
    assert count < 100_000  # the window, which would also make it wait, holds more


@every_client
async def test_what_cannot_be_confirmed_is_handed_back(api, broker):
    with relay_to(broker.address) as relay:  # noqa: SIM117
        with pytest.raises(pubsub_udp.Unconfirmed, match="2 messages were not confirmed") as failure:
            async with api.connect(relay.address, timeout=1) as client:
                relay.to_target.cut = True
                await client.publish("t", b"one", attributes={"n": 1})
                await client.publish("t", b"two")
    assert failure.value.messages == [("t", b"one", {"n": 1}), ("t", b"two", {})]


@every_client
async def test_strict_topics_refuse_loudly(api):
    async with (
        api.Broker("127.0.0.1:0", strict_topics=True) as broker,
        api.connect(broker.address) as client,
    ):
        with pytest.raises(pubsub_udp.NoSuchTopic):
            await client.subscribe("t")
        await client.publish("t", b"x")
        with pytest.raises(pubsub_udp.Unconfirmed, match="does not exist"):
            await client.flush()


@every_client
async def test_leaving_the_block_raises_what_the_broker_refused(api):
    async with api.Broker("127.0.0.1:0", strict_topics=True) as broker:
        for wait in (True, False):
            with pytest.raises(pubsub_udp.Unconfirmed, match="does not exist"):
                async with api.connect(broker.address, wait=wait) as client:
                    await client.publish("t", b"x")


@every_client
async def test_polling_learns_why_no_more_will_come(api, broker):
    async with api.connect(broker) as admin, api.connect(broker, name="poller") as client:
        closed, standing = await client.subscribe("a"), await client.subscribe("b")
        await closed.aclose()
        with pytest.raises(pubsub_udp.Closed):
            closed.receive_nowait()
        with pytest.raises(api.Empty):
            standing.receive_nowait()
        await admin.evict("poller")
        with pytest.raises(pubsub_udp.Evicted):
            await client.wait_stopped()
        with pytest.raises(pubsub_udp.Evicted):
            standing.receive_nowait()
        assert client.state == "closed"


@every_client
async def test_a_replaced_client_stops_with_an_error(api, broker):
    async with api.connect(broker.address, name="twin") as first:
        subscription = await first.subscribe("t")
        async with api.connect(broker.address, name="twin"):
            with pytest.raises(pubsub_udp.Replaced):
                await anext(subscription)
            with pytest.raises(pubsub_udp.Replaced):
                await first.publish("t", b"x")


@every_client
async def test_a_client_moves_to_its_second_broker_and_logs_the_gap(api, broker, caplog):
    stop = anyio.Event()

    async def short_lived(task_status):
        async with api.Broker("[::1]:0") as running:
            task_status.started(running)
            await stop.wait()

    async with anyio.create_task_group() as tasks:
        first = await tasks.start(short_lived)
        async with api.connect([first.address, broker.address]) as client:
            subscription = await client.subscribe("t")
            assert len(first.status()["clients"]) == 1
            stop.set()
            while not broker.status()["subscriptions"]:
                await anyio.sleep(0.01)
            await client.publish("t", b"x")
            assert await take(subscription, 1) == [b"x"]
            await client.topics()
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == ["may have missed messages on 't': broker restarted"]


@both_loops
async def test_a_subscriber_that_falls_behind_is_told_exactly_what_it_missed(api):
    gaps = []
    async with (
        api.Broker("127.0.0.1:0", queue_bytes=100_000) as broker,
        api.connect(broker.address) as client,
    ):
        subscription = await client.subscribe("t", overflow="drop", on_gap=gaps.append)
        for payload in numbered(2000, 1000):
            await client.publish("t", payload)
        await client.flush()
        messages = [await anext(subscription)]
        while messages[-1].index < 2000:
            messages.append(await anext(subscription))
    assert 0 < 2000 - len(messages) == subscription.missed == sum(gap.count for gap in gaps)


@every_client
async def test_m6_a_client_keeps_trying_through_icmp_errors_until_its_timeout(api):
    address = free_address()
    with pytest.raises(pubsub_udp.BrokerUnreachable, match="nothing listens there"):
        async with api.connect(address, timeout=0.3):
            pass

    async def late_broker():
        await anyio.sleep(0.5)
        async with api.Broker(address):
            await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(late_broker)
        async with api.connect(address) as client:
            assert await client.topics() == []
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("classic", [False, True])
@both_loops
async def test_only_a_client_that_was_never_answered_is_told_to_start_a_broker(api, broker, classic):
    with relay_to(broker.address) as relay:
        async with api.connect(relay.address, classic=classic, timeout=2) as client:
            await client.create_topic("t")
            relay.to_target.cut = True
            with pytest.raises(pubsub_udp.BrokerUnreachable, match="answered earlier, so check the link"):
                await client.create_topic("u")
        with pytest.raises(pubsub_udp.BrokerUnreachable, match=r"does not answer.*; start one with"):
            async with api.connect(relay.address, classic=classic, timeout=0.2) as client:
                await client.create_topic("u")


@pytest.mark.parametrize("jump", [3600, -3600])
@both_loops
async def test_m11_nothing_happens_when_the_wall_clock_jumps(api, broker, monkeypatch, caplog, jump):
    caplog.set_level(logging.INFO)
    async with api.connect(broker.address, name="c") as client:
        subscription = await client.subscribe("t")
        await client.publish("t", b"before")
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + jump)
        monkeypatch.setattr(time, "time_ns", lambda: int((real() + jump) * 1e9))
        await anyio.sleep(1.1)  # past a heartbeat and a review of the broker's tables
        await client.publish("t", b"after")
        assert await take(subscription, 2) == [b"before", b"after"]
        assert [record.getMessage().split()[1] for record in caplog.records] == ["arrived:"]


@every_client
async def test_the_classic_dialect_has_the_same_calls(api, broker):
    async with api.connect(broker.address, classic=True) as client:
        assert await client.create_topic("t")
        async with await client.subscribe("t") as subscription:
            await client.publish("t", "rain")
            assert await take(subscription, 1) == [b"rain"]
        assert broker.status()["subscriptions"] == []
        with pytest.raises(pubsub_udp.MessageTooLarge, match="1,394"):
            await client.publish("t", bytes(1395))


def test_importing_the_package_needs_neither_trio_nor_spark():
    code = "import sys, pubsub_udp; print({'trio', 'pyspark', 'numpy', 'construct'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
