"""The status lists clients by name, with when each was last heard."""

from itertools import takewhile

import pytest

from pubsub_udp.broker.session import Session
from pubsub_udp.broker.status import status
from pubsub_udp.sim.world import World


def test_clients_are_listed_by_name_with_the_time_since_each_was_heard():
    world = World()
    clients = {name: world.client(name) for name in ("c", "a", "b")}
    world.run_for(1)
    world.kill(clients["b"].host)
    world.run_for(30)
    rows = world.broker.status(world.now)["clients"]
    assert [row["name"] for row in rows] == ["a", "b", "c"]
    assert [row["last_heard_s"] for row in rows] == pytest.approx([0.5, 30.5, 0.5], abs=0.6)


def test_the_time_since_a_client_was_heard_outlasts_its_connection():
    world = World()
    client = world.client("c")
    world.run_for(20)
    world.kill(client.host)
    (peer,) = world.broker.listener.peers.values()
    world.broker.listener.forget(peer, world.now)
    world.run_for(30)
    (row,) = world.broker.status(world.now)["clients"]
    assert (row["rtt_ms"], row["last_heard_s"]) == (None, pytest.approx(30.5, abs=0.6))


def test_many_clients_are_sorted_a_slice_at_a_time():
    core = World().broker.core
    names = [f"c{number * 7919 % 10_007}" for number in range(10_007)]
    core.sessions.by_name.update({name: Session(name, 1) for name in names})
    pauses = takewhile(lambda row: row is None, status(core, 0)["clients"].items)
    assert len(list(pauses)) == len(names)
    assert [row["name"] for row in status(core, 0)["clients"].items if row] == sorted(names)
