"""Tests which peers are taken for dead, and how dialers retry."""

from itertools import pairwise

import pytest

from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from pubsub_udp.wire.datagram import read_head
from pubsub_udp.wire.header import Kind
from tests.keys import MASTER
from tests.traffic import Wiretap, has, publish_steadily
from tests.transport.long_links import LongLink

BAD = Faults(delay=0.3, loss=0.2)


def departures(world):
    return [line for line in world.log.lines if "departed" in line or "lost the" in line]


@pytest.mark.parametrize("seed", range(4))
def test_healthy_sensors_on_a_bad_link_are_never_given_up(seed):
    world = World(seed, BAD)
    sensors = [world.client(f"sensor{number}") for number in range(8)]
    for sensor in sensors[:4]:
        publish_steadily(world, sensor, "t", [bytes(20)] * 24, 10)
    world.run_until(lambda: all(each.node.is_connected for each in sensors))
    world.log.lines.clear()
    world.run_for(240)
    assert not departures(world)


def test_a_link_that_turns_bad_at_once_is_not_given_up():
    world = World(0, Faults(delay=0.3))
    for number in range(40):
        world.client(f"sensor{number}")
    world.run_for(10)
    world.set_faults(BAD)
    world.run_for(20)
    assert not departures(world)


def test_a_link_between_brokers_holds_on_a_bad_path():
    world = Overlay([("edge", "hub")], faults=BAD)
    world.settle()
    world.log.lines.clear()
    world.run_for(900)
    assert not departures(world)


@pytest.mark.parametrize("delay", [0.0005, 0.05, 0.3])
@pytest.mark.parametrize("uptime", [0.5, 20])
def test_a_dead_client_on_a_clean_link_is_noticed_after_three_keep_alives(delay, uptime):
    world = LongLink(Faults(delay=delay))
    world.run_for(uptime)
    world.kill(world.far.host)
    world.run_for(delay + 3.5)  # the broker looks twice a second
    assert any("'far' departed: away" in line for line in world.log.lines)


def test_a_dead_client_on_a_bad_link_is_noticed_within_fifteen_seconds():
    world = LongLink(BAD)
    world.run_for(60)
    world.kill(world.far.host)
    world.run_until(lambda: departures(world), 16)


def test_data_and_acks_stand_in_for_heartbeats():
    world = LongLink(Faults(delay=0.05))
    tap = Wiretap(world)
    world.readings(40, 0.9, downwards=True)
    assert not any(has(each, Kind.HEARTBEAT) for each in tap if each.time > world.times[1])


def attempts(world, duration):
    tap = Wiretap(world)
    world.run_for(duration)
    return [each.time for each in tap if each.source[0] == "far" and read_head(each.data)[0] == Kind.RTS]


@pytest.mark.parametrize("grace", [20, 120, 400])
def test_retries_stay_close_for_the_brokers_grace_period_and_then_back_off(grace):
    world = LongLink(Faults(delay=0.05), broker={"grace": grace})
    reader, start = world.far.subscribe("t"), world.now
    world.partition("far", "broker")
    waits = [(later - start, later - earlier) for earlier, later in pairwise(attempts(world, grace + 200))]
    assert max(wait for time, wait in waits if time < grace + 5) <= 2
    last = [wait for _, wait in waits[-5:]]
    assert 0.7 * min(15, grace / 4) < min(last) <= max(last) <= min(15, grace / 4) and len(set(last)) == 5
    world.partition("far", "broker", cut=False)
    world.run_until(lambda: world.far.node.is_connected and reader.gaps, 20)


def test_an_outage_that_ends_just_within_the_grace_period_loses_nothing():
    world = LongLink(Faults(delay=0.05))
    reader = world.far.subscribe("t")
    world.partition("far", "broker")
    world.near.publish("t", [b"kept"])
    world.run_for(120)
    world.partition("far", "broker", cut=False)
    world.run_for(5)
    assert (reader.payloads, reader.gaps) == ([b"kept"], [])


def test_a_refused_key_backs_off_at_once():
    world = LongLink(Faults(delay=0.05), sealed=True)
    world.kill(world.broker_host)
    world.start_broker()
    world.broker.set_keys(Keyring([Key(name="other", secret=bytes(range(32)))]), world.now)
    times = attempts(world, 100)
    assert sum(time > times[0] + 30 for time in times) <= 3 * 3  # each try takes up to three
    world.broker.set_keys(Keyring([MASTER]), world.now)
    world.run_until(lambda: world.far.node.is_connected, 31)


def test_a_caller_whose_connection_id_is_taken_draws_another():
    world = LongLink(Faults(delay=0.05))
    late, taken = world.client("late"), [world.far.node.pool.first.connection.id]
    random, draw = late.node.pool.random, late.node.pool.random.getrandbits
    world.far.publish("t", [b""])
    late.host.suspended = True
    world.run_for(1)
    random.getrandbits = lambda bits: taken.pop() if taken else draw(bits)
    late.host.suspended = False
    world.run_until(lambda: late.node.is_connected, 2)
    assert not taken and world.far.node.pool.first.connection.id != late.node.pool.first.connection.id
