"""Counts the calls of Python functions for each message, so that a slower path shows without a clock.

A call of compiled code is not counted. So the compiled form's bounds say how much of a path is still
interpreted. Each bound is about a tenth above the count. Lower it when the count falls.
"""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import trio

import pubsub_udp
from pubsub_udp import blocking
from pubsub_udp.runtime.trio.event_loop_thread import EventLoopThread
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.network import Intercepted
from pubsub_udp.sim.world import World
from tests.forms import IS_COMPILED
from tests.traffic import numbered

NOT_COUNTED = __file__, contextmanager.__code__.co_filename


@contextmanager
def counting(calls, name):
    def note(frame, event, _):
        calls[name] += event == "call" and frame.f_code.co_filename not in NOT_COUNTED

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


def count_calls_of(host, calls, name):
    def receive(*read):
        with counting(calls, name):
            node.receive(*read)

    def poll(now):
        with counting(calls, name):
            return list(node.poll(now))

    def deadline():
        with counting(calls, name):
            return node.deadline()

    node = host.node
    host.node = Intercepted(node, receive=receive, poll=poll, deadline=deadline)


def calls_for_each_round(play, rounds):
    """Return the calls in each node's receive, poll and deadline, after some rounds to warm up."""
    world, calls = World(faults=Faults(delay=0.0001)), Counter()
    publisher, subscriber = world.client("p"), world.client("s")
    subscriber.subscribe("#")
    for _ in range(rounds):
        play(world, publisher)
    for name, host in [
        ("publisher", publisher.host),
        ("broker", world.broker_host),
        ("subscriber", subscriber.host),
    ]:
        count_calls_of(host, calls, name)
    for _ in range(rounds):
        play(world, publisher)
    assert publisher.is_flushed
    return {name: count / rounds for name, count in calls.items()}


def a_lone_message(world, publisher):
    publisher.publish("t", [bytes(64)])
    world.run_for(0.005)


def a_batch_on_each_of_50_topics(world, publisher):
    for topic in range(50):
        publisher.publish(f"t/{topic}", [bytes(64)] * 30)
    world.run_for(0.02)


def a_heartbeat(world, publisher):
    world.run_for(1)


@pytest.mark.parametrize(
    ("play", "rounds", "plain", "compiled"),
    [
        (a_lone_message, 100, (225, 400, 135), (6, 46, 1.5)),
        (a_batch_on_each_of_50_topics, 5, (4350, 11_100, 3750), (255, 840, 4)),
        (a_heartbeat, 20, (230, 380, 230), (1.5, 130, 1.5)),
    ],
)
def test_the_cores_make_few_calls(play, rounds, plain, compiled):
    calls = calls_for_each_round(play, rounds)
    bounds = dict(zip(("publisher", "broker", "subscriber"), compiled if IS_COMPILED else plain, strict=True))
    assert all(bounds[name] / 2 < calls[name] <= bounds[name] for name in bounds), calls


async def test_in_a_flood_a_message_takes_few_calls_on_its_way_in_and_out(monkeypatch):
    calls, payloads = Counter(), numbered(1000)
    monkeypatch.setattr("pubsub_udp.runtime.message_iterator.YIELD_INTERVAL", 1000)
    async with pubsub_udp.Broker("127.0.0.1:0") as broker, pubsub_udp.connect(broker) as client:
        subscription, client._runner.publish_slice = await client.subscribe("t"), 1000
        await client.publish("t", b"first")
        await anext(subscription)
        with counting(calls, "publish"):
            for payload in payloads:
                await client.publish("t", payload)
        await client.flush()
        while sum(len(each.body) for each in subscription._inbox._waiting) < sum(map(len, payloads)):
            await trio.sleep(0.01)
        with counting(calls, "take"):
            async for message in subscription:
                if message.payload == payloads[-1]:
                    break
    assert calls["publish"] <= 1.1 * len(payloads) * (1 if IS_COMPILED else 3)
    assert calls["take"] <= len(payloads) * (0.1 if IS_COMPILED else 2.3)


def test_a_flood_of_the_blocking_client_seldom_crosses_to_its_thread(cli, monkeypatch):
    crossings, payloads, wait = [], numbered(5000), EventLoopThread._wait
    monkeypatch.setattr(EventLoopThread, "_wait", lambda *given: crossings.append(None) or wait(*given))
    monkeypatch.setattr("pubsub_udp.runtime.message_iterator.YIELD_INTERVAL", 1000)
    with blocking.connect(cli.broker().address) as client:
        subscription, client._client._runner.publish_slice = client.subscribe("t"), 1000
        crossings.clear()
        for payload in payloads:
            client.publish("t", payload)
        assert len(crossings) <= 2
        assert [next(subscription).payload for _ in payloads] == payloads
        assert len(crossings) < len(payloads) / 10
