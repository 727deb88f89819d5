import json
import socket
import time
import urllib.request

import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families

import pubsub_udp
from tests.runtime.clients import both_loops, every_client, until


@every_client
async def test_filters_history_strength_and_status_work_together(api, broker):
    async with (
        api.connect(broker.address, name="p1") as strong,
        api.connect(broker.address, name="s1", nice=3) as other,
    ):
        await strong.create_topic("stock", history=2)
        await strong.advertise("stock", where="[s,=,AAPL][p,=,*]", strength=9)
        await other.advertise("stock", strength=1)
        for price in (90, 110, 120):
            await strong.publish("stock", str(price), attributes={"s": "AAPL", "p": price})
        await other.publish("stock", "suppressed", attributes={"s": "AAPL", "p": 999})
        with pytest.raises(pubsub_udp.NotAdvertised):
            await strong.publish("stock", "x", attributes={"s": "IBM", "p": 1})
        await strong.flush()
        await other.flush()
        subscription = await other.subscribe("stock", where='s = "AAPL" and p > 100', history=5)
        status = await other.status()
        await strong.unadvertise("stock")
        await other.publish("stock", "mine", attributes={"s": "AAPL", "p": 101})
        assert [(await anext(subscription)).payload for _ in range(3)] == [b"110", b"120", b"mine"]
    assert status["topics"][0]["publishers"][0] == {"name": "p1", "strength": 9, "owner": True}
    assert status["advertisements"][0] == {"topic": "stock", "filter": 's = "AAPL" and p = *', "via": "p1"}
    assert status["subscriptions"] == [{"topic": "stock", "filter": 's = "AAPL" and p > 100', "via": "s1"}]
    assert status["routes"][1] == {
        "client": "s1",
        "via": "s1",
        "link": "udp",
        "hordes": [],
        "nice": 3,
        "lines": ["stock"],
    }


@every_client
async def test_a_message_that_expires_while_the_application_is_busy_is_a_gap(api, broker):
    gaps = []
    async with api.connect(broker) as client:
        subscription = await client.subscribe("t", on_gap=gaps.append)
        await client.publish("t", "stale", ttl=0.01)
        await client.publish("t", "lasting")
        await anyio.sleep(0.05)
        message = await anext(subscription)
    assert (message.payload, message.missed, [gap.reason for gap in gaps]) == (b"lasting", 1, ["ttl expired"])


@every_client
async def test_a_request_gets_its_reply_or_the_handlers_failure(api, broker):
    async def divide(payload):
        return str(100 // int(payload))

    async with api.connect(broker.address) as caller, api.connect(broker.address) as server:
        with pytest.raises(pubsub_udp.NoServer):
            await caller.request("divide", "1")
        async with api.serving(server, "divide", divide):
            with pytest.raises(pubsub_udp.RequestFailed, match="ZeroDivisionError"):
                await caller.request("divide", "0")
            assert await caller.request("divide", "4") == b"25"


@both_loops
async def test_closing_the_client_ends_serve(api, broker):
    async with anyio.create_task_group() as tasks, api.connect(broker) as client:
        tasks.start_soon(client.serve, "c", anyio.sleep)
        await until(lambda: broker.status()["routes"][0]["hordes"])
    assert broker.status()["routes"] == []


@both_loops
async def test_requests_run_side_by_side_and_fail_when_their_server_is_cancelled(api, broker):
    arrived, failures = [], []

    async def hang(payload):
        arrived.append(payload)
        await anyio.sleep_forever()

    async def ask():
        with pytest.raises(pubsub_udp.RequestFailed, match="stopped") as failure:
            await client.request("hang")
        failures.append(failure)

    async with api.connect(broker.address) as client:
        async with anyio.create_task_group() as asking, api.serving(client, "hang", hang):
            for _ in range(3):
                asking.start_soon(ask)
            await until(lambda: len(arrived) == 3)
        with pytest.raises(pubsub_udp.NoServer):
            await client.request("hang")
    assert len(arrived) == len(failures) == 3


@both_loops
async def test_the_largest_request_and_reply_pass(api, broker):
    async def reverse(payload):
        return payload[::-1]

    body = bytes(range(256)) * 65536
    async with api.connect(broker.address) as client, api.serving(client, "reverse", reverse):
        assert await client.request("reverse", body) == body[::-1]


@every_client
async def test_a_block_that_ends_in_an_error_leaves_its_will(api, broker):
    async with api.connect(broker.address) as watcher:
        wills, presence = (
            await watcher.subscribe("wills"),
            await watcher.subscribe("$clients/+", where='event = "departed"'),
        )
        async with api.connect(broker.address, will_topic="wills", will_payload="tidy"):
            pass
        with pytest.raises(KeyError):
            async with api.connect(broker.address, name="c", will_topic="wills", will_payload="crashed"):
                raise KeyError
        assert (await anext(wills)).payload == b"crashed"
        assert [json.loads((await anext(presence)).payload)["reason"] for _ in range(2)] == [
            "closed",
            "failed",
        ]


@both_loops
async def test_a_client_in_the_brokers_process_needs_no_socket(api, broker, monkeypatch):
    async with api.connect(broker.address, name="far") as far:
        subscription = await far.subscribe("t")
        monkeypatch.setattr(socket, "socket", None)
        async with api.connect(broker, name="near") as near:
            own = await near.subscribe("t")
            await near.publish("t", bytes(3_000_000))
            assert (await anext(own)).payload == (await anext(subscription)).payload == bytes(3_000_000)
            assert [route["link"] for route in broker.status()["routes"]] == ["udp", "in-process"]
    assert broker.status()["clients"] == []


@every_client
async def test_what_the_classic_dialect_lacks_is_refused_by_name(api, broker):
    async with api.connect(broker.address, classic=True) as client:
        for attempt in (
            lambda: client.subscribe("t", where="a = 1"),
            lambda: client.create_topic("t", history=1),
            lambda: client.advertise("t"),
            lambda: client.publish("t", "x", ttl=1),
            lambda: client.request("x"),
        ):
            with pytest.raises(pubsub_udp.InvalidArgument, match="classic dialect"):
                await attempt()


@both_loops
async def test_prometheus_can_read_the_metrics(api):
    def scrape(address):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
            return {
                (sample.name, *sample.labels.values()): sample.value
                for each in families
                for sample in each.samples
            }

    topic = 'a "quoted"\ntopic'
    async with api.Broker("127.0.0.1:0", metrics="127.0.0.1:0") as broker, api.connect(broker) as client:
        for _ in range(3):
            await client.publish(topic, b"")
        await client.flush()
        samples = await anyio.to_thread.run_sync(scrape, broker.metrics_address)
        with pytest.raises(pubsub_udp.AddressUnavailable, match="in use"):
            async with api.Broker("127.0.0.1:0", metrics=broker.metrics_address):
                pass
    assert (
        samples["pubsub_udp_topic_published_total", topic]
        == samples["pubsub_udp_messages_published_total",]
        == 3
    )
    assert samples["pubsub_udp_clients", "present"] == 1


@pytest.mark.parametrize("in_process", [False, True])
@both_loops
async def test_time_in_the_socket_of_a_blocked_process_counts_towards_a_messages_age(api, broker, in_process):
    async with api.connect(broker if in_process else broker.address) as client:
        subscription = await client.subscribe("t", on_gap=lambda gap: None)
        client.publish_nowait("t", "stale", ttl=0.1)
        client.publish_nowait("t", "lasting")
        client._driver.service()
        time.sleep(0.2)
        message = await anext(subscription)
    assert (message.payload, message.missed) == (b"lasting", 1)


@every_client
async def test_arguments_of_the_wrong_type_are_named(api, broker):
    async with api.connect(broker) as client:
        for attempt, words in (
            (lambda: client.publish(["t"], b""), "topic must be a str"),
            (lambda: client.publish("t", b"", attributes=[1]), "must be a dict"),
            (lambda: client.subscribe("t", on_gap=3), "on_gap"),
        ):
            with pytest.raises(pubsub_udp.InvalidArgument, match=words):
                await attempt()


@both_loops
async def test_a_server_that_leaves_still_sends_all_the_replies_that_it_has_made(api, broker):
    count, replies, running, may_end = 200, [], set(), anyio.Event()

    async def handler(payload):
        running.add(payload)
        await may_end.wait()
        running.remove(payload)
        return payload

    async def ask(payload):
        replies.append(await caller.request("echo", payload))

    async with api.connect(broker.address) as caller, anyio.create_task_group() as callers:  # noqa: SIM117
        async with api.connect(broker.address) as server, api.serving(server, "echo", handler):
            for number in range(count):
                callers.start_soon(ask, b"%d" % number)
            while len(running) < count:
                await anyio.sleep(0.01)
            may_end.set()
            while running:
                await anyio.sleep(0)
    assert len(set(replies)) == count
