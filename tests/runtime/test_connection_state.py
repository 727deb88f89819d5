"""A client can start without a broker, shows its state, and limits single waits."""

import logging
import socket

import anyio
import pytest

import pubsub_udp
from pubsub_udp.runtime import resolver
from tests.processes import free_address
from tests.runtime.clients import every_client, relay_to, take, until


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def published(broker):
    return sum(row["published"] for row in broker.status()["topics"] if row["name"] == "t")


@every_client
async def test_what_is_published_before_there_is_a_broker_arrives_in_order(api):
    address, states = free_address(), []
    async with api.connect(address, wait=False, on_state=states.append) as client:
        for payload in (b"1", b"2", b"3"):
            await client.publish("t", payload)
        assert (client.state, client.is_connected, states) == ("connecting", False, [])
        with pytest.raises(pubsub_udp.BrokerUnreachable, match=r"within 0\.05 s .*nothing listens there"):
            await client.wait_connected(0.05)
        async with api.Broker(address, history=3):
            await client.wait_connected()
            assert (client.state, client.is_connected) == ("connected", True)
            await client.flush()
            assert await take(await client.subscribe("t", history=3), 3) == [b"1", b"2", b"3"]
        await until(lambda: client.state == "reconnecting")
        async with api.Broker(address):
            await client.wait_connected()
        await until(lambda: not client.is_connected)
    assert states == ["connected", "reconnecting", "connected", "reconnecting", "closed"]
    with pytest.raises(pubsub_udp.Closed):
        await client.wait_connected()


@pytest.mark.parametrize("classic", [False, True])
@pytest.mark.parametrize("error", [socket.EAI_AGAIN, socket.EAI_NONAME])
@every_client
async def test_a_client_starts_before_its_brokers_name_can_be_looked_up(
    api, broker, monkeypatch, caplog, classic, error
):
    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        if flags & socket.AI_NUMERICHOST:  # trio asks first whether it is an address.
            raise socket.gaierror(socket.EAI_NONAME, "not a number")
        if not has_signal:
            raise socket.gaierror(error, "no signal")
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", ("127.0.0.1", port))]

    has_signal = False
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(resolver, "LOOKUP_PAUSE", 0.01)
    monkeypatch.setattr("pubsub_udp.transport.dialer.EAGER_WAIT", 0.02)
    async with api.connect(
        broker.address.replace("127.0.0.1", "hub.test"), wait=False, classic=classic
    ) as client:
        await client.publish("t", b"x")
        await until(lambda: warnings_in(caplog))
        has_signal = True
    assert published(broker) == 1
    (warning,) = warnings_in(caplog)
    assert "cannot find the host 'hub.test' (no signal)" in warning


@every_client
async def test_leaving_at_once_still_delivers_to_a_broker_that_is_there(api, broker, caplog):
    async with api.connect(broker.address, wait=False) as client:
        await client.publish("t", b"x")
    assert (published(broker), warnings_in(caplog)) == (1, [])


@every_client
async def test_leaving_without_a_broker_does_not_fail_but_says_what_is_dropped(api, caplog):
    async with api.connect(free_address(), wait=False, timeout=None):
        pass
    assert warnings_in(caplog) == []
    async with api.connect(free_address(), wait=False, timeout=0.05) as client:
        await client.publish("t", b"1")
        await client.publish("u", b"2")
    with pytest.raises(KeyError):
        async with api.connect(free_address(), wait=False) as client:
            await client.publish("t", b"3")
            raise KeyError
    left, failed = warnings_in(caplog)
    assert "drops" in left and "2 messages were not confirmed: cannot reach a broker" in left
    assert "drops" in failed and "1 message was not confirmed" in failed


@every_client
async def test_a_last_will_is_left_once_the_broker_answers(api, broker):
    async with api.connect(broker) as watcher:
        wills = await watcher.subscribe("wills")
        with pytest.raises(KeyError):
            async with api.connect(
                broker.address, wait=False, will_topic="wills", will_payload="x"
            ) as client:
                await client.topics()
                raise KeyError
        assert await take(wills, 1) == [b"x"]


@every_client
async def test_a_failing_on_state_is_logged_and_the_client_goes_on(api, broker, caplog):
    async with api.connect(broker.address, on_state=int) as client:
        await client.publish("t", b"x")
    assert published(broker) == 1
    assert warnings_in(caplog) == [
        f"on_state failed for the state {each!r}" for each in ("connected", "closed")
    ]


@every_client
async def test_a_flush_that_times_out_leaves_its_messages_queued(api, broker):
    with relay_to(broker.address) as relay:
        async with api.connect(relay.address, timeout=None) as client:
            await client.flush(timeout=0)
            relay.to_target.cut = True
            await client.publish("t", b"x")
            with pytest.raises(pubsub_udp.Unconfirmed, match=r"time-out of 0\.05 s") as failure:
                await client.flush(timeout=0.05)
            relay.to_target.cut = False
    assert (failure.value.messages, published(broker)) == ([("t", b"x", {})], 1)


@every_client
async def test_a_flush_with_its_own_time_out_outlasts_the_clients(api):
    address = free_address()
    async with api.connect(address, wait=False, timeout=0.01) as client:
        await client.publish("t", b"x")
        with pytest.raises(pubsub_udp.Unconfirmed, match=r"cannot reach a broker .* within 0\.1 s"):
            await client.flush(timeout=0.1)


@every_client
async def test_a_requests_time_out_takes_the_place_of_the_clients(api, broker):
    async def nap(payload):
        await anyio.sleep(float(payload))
        return "awake"

    async with (
        api.connect(broker) as server,
        api.serving(server, "nap", nap),
        api.connect(broker, wait=False, timeout=0.01) as hasty,
    ):
        assert await hasty.request("nap", "0.1", timeout=60) == b"awake"
        with pytest.raises(pubsub_udp.RequestFailed, match=r"no reply came within 0\.02 s"):
            await server.request("nap", "0.3", timeout=0.02)


@pytest.mark.parametrize("timeout", [-1, "5", float("nan")])
@every_client
async def test_a_bad_time_out_is_refused_by_name(api, broker, timeout):
    async with api.connect(broker) as client:
        for call, *arguments in [(client.flush,), (client.wait_connected,), (client.request, "c")]:
            with pytest.raises(pubsub_udp.InvalidArgument, match="timeout"):
                await call(*arguments, timeout=timeout)
