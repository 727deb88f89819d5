"""Nodes look host names up whenever they dial. A table stands in for the name server."""

import socket
from ipaddress import ip_address

import pytest
import trio

import pubsub_udp
from pubsub_udp import Broker, connect
from pubsub_udp.client import classic as classic_client
from pubsub_udp.cluster.links import dial
from pubsub_udp.runtime import environment, resolver
from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.runtime.trio import relay
from pubsub_udp.sim.faults import Faults
from tests.processes import PATIENCE

HANGS = object()
NO_ANSWER = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")


class Names(dict):
    """Maps a name to an address, to an error, or to HANGS."""

    lookups = 0

    async def getaddrinfo(self, host, port, *options):
        self.lookups += 1
        entry = self.get(host.decode(), socket.gaierror(socket.EAI_NONAME, "Name or service not known"))
        await (trio.sleep_forever() if entry is HANGS else trio.lowlevel.checkpoint())
        if isinstance(entry, OSError):
            raise entry
        address = (entry, port) if ip_address(entry).version == 4 else (entry, port, 0, 0)
        return [(0, socket.SOCK_DGRAM, 0, "", address)]


@pytest.fixture
async def names(monkeypatch):
    monkeypatch.setattr(resolver, "LOOKUP_PAUSE", 0.02)
    monkeypatch.setattr(environment, "LOOKUP_WAIT", 0.2)
    monkeypatch.setattr(environment, "ANNOUNCE_INTERVAL", 0.05)
    monkeypatch.setattr(dial, "IDLE_LOOKUP_INTERVAL", 0.05)
    monkeypatch.setattr(relay, "LOOK_UP_AFTER", 0.05)
    monkeypatch.setattr(classic_client, "RENEWAL_INTERVAL", 0.1)
    table = Names({"hub.test": "127.0.0.2"})
    trio.socket.set_custom_hostname_resolver(table)
    with trio.fail_after(PATIENCE):
        yield table


async def until(condition):
    while not condition():
        await trio.sleep(0.01)


def port_of(node):
    return parse_address(node.address)[1]


def peers_of(broker):
    return [(row["name"], row["up"], row["problem"]) for row in broker.status()["peers"]]


async def start_broker(nursery, *arguments, **options):
    """Returns a broker, and an async function that stops it."""
    stopping, stopped = trio.Event(), trio.Event()

    async def run(task_status):
        async with Broker(*arguments, **options) as broker:
            task_status.started(broker)
            await stopping.wait()
        stopped.set()

    async def stop():
        stopping.set()
        await stopped.wait()

    return await nursery.start(run), stop


@pytest.mark.parametrize("classic", [False, True])
@pytest.mark.parametrize("new_host", ["127.0.0.3", "[::1]"])
async def test_a_client_follows_its_brokers_name_to_a_new_address(names, nursery, classic, new_host):
    old, stop = await start_broker(nursery, "127.0.0.2:0")
    async with connect(f"hub.test:{port_of(old)}", classic=classic, timeout=PATIENCE) as client:
        await client.create_topic("t")
        await stop()
        names["hub.test"] = new_host.strip("[]")
        async with Broker(f"{new_host}:{port_of(old)}") as new:
            await client.publish("t", b"x")
            await client.flush()
            assert [row["published"] for row in new.status()["topics"] if row["name"] == "t"] == [1]


async def test_a_client_that_dials_again_prefers_the_new_address_to_an_old_one_that_still_answers(names):
    async with (
        Broker("127.0.0.2:0") as old,
        Broker(f"127.0.0.3:{port_of(old)}") as new,
        connect(f"hub.test:{port_of(old)}") as client,
    ):
        names["hub.test"] = "127.0.0.3"
        await trio.sleep(2 * resolver.LOOKUP_PAUSE)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pubsub_udp.transport.dialer.LOOKUP_PATIENCE", PATIENCE)
            client._node.pool.first.dialer.drop(pubsub_udp.clock.monotonic())
            await client.create_topic("t")
        assert "t" in [row["name"] for row in new.status()["topics"]]


async def test_a_connected_client_looks_nothing_up(names):
    async with Broker("127.0.0.2:0") as hub, connect(f"hub.test:{port_of(hub)}") as client:
        await client.create_topic("first")
        await trio.sleep(2 * resolver.LOOKUP_PAUSE)
        before = names.lookups
        for number in range(50):
            await client.create_topic(str(number))
        assert names.lookups == before


@pytest.mark.parametrize("outcome", [HANGS, NO_ANSWER, socket.gaierror(socket.EAI_NONAME, "unknown")])
async def test_a_client_calls_the_last_known_address_while_lookups_fail(names, nursery, outcome):
    old, stop = await start_broker(nursery, "127.0.0.2:0")
    async with connect(f"hub.test:{port_of(old)}", timeout=PATIENCE) as client:
        names["hub.test"], before = outcome, names.lookups
        await stop()
        await until(lambda: names.lookups > before)
        async with Broker(old.address):
            assert await client.create_topic("t")


async def test_a_lookup_that_never_ends_is_given_up_and_made_again(names, monkeypatch):
    monkeypatch.setattr(resolver, "LOOKUP_TIMEOUT", 0.05)
    names["hub.test"] = HANGS
    async with (
        Broker("127.0.0.2:0", name="hub") as hub,
        Broker("127.0.0.1:0", peers=f"hub.test:{port_of(hub)}") as edge,
    ):
        names["hub.test"] = "127.0.0.2"
        await until(lambda: peers_of(edge) == [("hub", True, None)])


async def test_a_time_out_names_the_lookup_that_fails(names, nursery):
    hub, stop = await start_broker(nursery, "127.0.0.2:0")
    async with connect(f"hub.test:{port_of(hub)}") as client:
        names["hub.test"] = NO_ANSWER
        await stop()
        await until(lambda: client._node.brokers.lookup_problems)
        client._runner.timeout = 0.05
        with pytest.raises(
            pubsub_udp.BrokerUnreachable, match=r"cannot find the host 'hub.test'.*name server"
        ):
            await client.create_topic("t")


@pytest.mark.parametrize("classic", [False, True])
async def test_first_contact_with_a_name_that_does_not_exist_fails_at_once(names, classic):
    with pytest.raises(pubsub_udp.AddressUnavailable, match=r"'typo.test'.*check its spelling"):
        async with connect("typo.test", classic=classic, timeout=2 * PATIENCE):
            pass
    assert names.lookups == 1


async def test_first_contact_waits_for_a_name_server_that_does_not_answer_yet(names, nursery):
    async def come_up():
        await until(lambda: names.lookups > 2)
        names["hub.test"] = "127.0.0.2"

    names["hub.test"] = NO_ANSWER
    nursery.start_soon(come_up)
    async with Broker("127.0.0.2:0") as hub, connect(f"hub.test:{port_of(hub)}", timeout=PATIENCE) as client:
        assert await client.create_topic("t")


@pytest.mark.parametrize("outcome", [HANGS, NO_ANSWER])
async def test_first_contact_gives_a_name_server_no_more_than_the_time_out(names, outcome):
    names["hub.test"] = outcome
    with pytest.raises(pubsub_udp.AddressUnavailable, match="name server"):
        async with connect("hub.test", timeout=0.1):
            pass


async def test_a_slow_name_does_not_keep_a_client_from_its_other_brokers(names, broker):
    names["slow.test"] = HANGS
    async with connect([f"slow.test:{port_of(broker)}", broker.address], timeout=PATIENCE) as client:
        assert await client.create_topic("t")


@pytest.mark.parametrize("routing", ["flood", "ring"])
@pytest.mark.parametrize("outcome", [HANGS, NO_ANSWER, None])
async def test_a_broker_starts_before_its_peers_name_resolves_and_says_so(names, routing, outcome):
    if outcome:
        names["late.test"] = outcome
    async with Broker("127.0.0.2:0", name="hub", routing=routing) as hub:
        peer = f"late.test:{port_of(hub)}"
        async with Broker("127.0.0.1:0", peers=peer, routing=routing) as edge:
            ((name, is_up, problem),) = peers_of(edge)
            assert (name, is_up) == (peer, False) and "cannot find the host 'late.test'" in problem
            if outcome is not HANGS:
                names["late.test"] = "127.0.0.2"
                await until(lambda: peers_of(edge) == [("hub", True, None)])


async def test_a_peer_link_follows_the_name_to_a_new_address(names, nursery):
    old, stop = await start_broker(nursery, "127.0.0.2:0", name="hub")
    async with Broker("127.0.0.1:0", peers=f"hub.test:{port_of(old)}") as edge:
        await stop()
        names["hub.test"] = "127.0.0.3"
        async with Broker(f"127.0.0.3:{port_of(old)}", name="hub") as new:
            await until(lambda: peers_of(edge) == [("hub", True, None)])
            assert edge.status()["peers"][0]["address"] == new.address


async def test_two_names_of_one_peer_share_a_link_until_one_of_them_moves(names):
    async with Broker("127.0.0.2:0", name="hub") as hub:
        peers = [f"{name}:{port_of(hub)}" for name in ("hub.test", "alias.test")]
        async with Broker("127.0.0.1:0", peers=peers) as edge:
            names["alias.test"] = "127.0.0.2"
            await until(lambda: peers_of(edge) == [("hub", True, None)])
            assert len(edge._node.links.dials) == 1
            async with Broker(f"127.0.0.3:{port_of(hub)}", name="other"):
                names["alias.test"] = "127.0.0.3"
                await until(lambda: sorted(peers_of(edge)) == [("hub", True, None), ("other", True, None)])


async def test_a_peers_name_that_meant_the_broker_itself_is_followed_to_another(names):
    async with (
        Broker("127.0.0.3:0", name="other") as other,
        Broker(f"127.0.0.2:{port_of(other)}", peers=f"hub.test:{port_of(other)}") as edge,
    ):
        await until(lambda: not peers_of(edge))
        names["hub.test"] = "127.0.0.3"
        await until(lambda: peers_of(edge) == [("other", True, None)])


async def test_a_rings_view_follows_the_name_that_a_member_announces(names):
    def hosts():
        return [member.host for member in ring._node.cluster.membership.view.members]

    async with Broker("127.0.0.2:0", routing="ring", announce="hub.test") as ring:
        assert hosts() == ["127.0.0.2"]
        names["hub.test"] = "127.0.0.3"
        await until(lambda: hosts() == ["127.0.0.3"])


async def test_the_relay_follows_its_targets_name(names, nursery):
    old, stop = await start_broker(nursery, "127.0.0.2:0")
    async with (
        relay.open_relay("127.0.0.1:0", f"hub.test:{port_of(old)}", Faults()) as link,
        connect(link.address, timeout=PATIENCE) as client,
    ):
        await stop()
        names["hub.test"] = "127.0.0.3"
        async with Broker(f"127.0.0.3:{port_of(old)}"):
            assert await client.create_topic("t")
