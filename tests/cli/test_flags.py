"""Flags whose features are tested elsewhere reach those features."""

import json
import signal
import socket
from itertools import pairwise
from statistics import mean

from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.transport.node import format_address
from tests.analysis.without_spark import packets_of
from tests.processes import PATIENCE, free_address, wait_for


def status(cli):
    return json.loads(cli.run("status", "--json").stdout)


def test_a_client_has_the_address_priority_and_datagram_size_that_it_asks_for(cli, tmp_path):
    cli.broker()
    local, capture = free_address(), tmp_path / "pub.pcap"
    sub = cli.sub("t", "-C1", "-N", "--bind", local, "--nice", "-5", "--no-offload")
    found = status(cli)
    assert (found["clients"][0]["address"], found["routes"][0]["nice"]) == (local, -5)
    assert cli.run("pub", "t", "x" * 5000, "--mtu", "600", "--pcap", capture).returncode == 0
    assert (sub.wait(), sub.output) == (0, b"x" * 5000)
    assert 500 < max(packet["size"] for packet in packets_of(capture)) <= 600


def test_a_broker_takes_its_rendezvous_from_the_flag(cli):
    flags = ("--routing", "rendezvous", "--rendezvous", "z")
    cli.broker("--name", "a", "--peer", cli.broker("--name", "z", *flags).address, *flags)
    wait_for(lambda: status(cli)["network"]["brokers"] == ["a", "z"], "the link")
    assert status(cli)["network"]["rendezvous"] == "z"


def test_a_ring_has_the_copies_and_a_durable_subscription_the_expiry_that_were_given(cli):
    cli.broker("--routing", "ring", "--copies", "1")
    assert cli.run("sub", "t", "--durable", "d", "--expiry", "3600", "-W0").returncode == 0
    found = status(cli)
    assert (found["ring"]["copies"], found["durable"][0]["expiry_s"]) == (1, 3600)


def test_a_rings_client_calls_another_member_at_its_announced_address(cli, tmp_path):
    hidden, capture = free_address(), tmp_path / "sub.pcap"
    mapped = cli.relay(hidden).address
    cli.broker("--name", "a", "--routing", "ring", "--announce", mapped, listen=hidden)
    seed = cli.broker("--name", "b", "--routing", "ring", "--peer", mapped).address
    wait_for(lambda: (status(cli)["ring"] or {}).get("members") == ["a", "b"], "the ring")
    assert cli.run("sub", "#", "-W0", "--pcap", capture).returncode == 0
    assert {packet["dst"] for packet in packets_of(capture)} & {seed, mapped, hidden} == {seed, mapped}


def test_a_relay_loses_in_bursts_of_the_length_that_was_given(cli):
    """The seed fixes the losses. Each on its own, they would come two in a row on average."""
    with socket.socket(type=socket.SOCK_DGRAM) as target, socket.socket(type=socket.SOCK_DGRAM) as source:
        target.bind(("127.0.0.1", 0))
        target.settimeout(PATIENCE)
        relay = cli.relay(format_address(target.getsockname()), "--loss=50", "--burst=10", "--seed=1")
        for number in range(200):
            source.sendto(bytes([number]), parse_address(relay.address))
        arrived = [target.recv(1)[0] for _ in range(40)]
    bursts = [later - earlier - 1 for earlier, later in pairwise(arrived) if later > earlier + 1]
    assert mean(bursts) > 5


def test_a_relay_holds_datagrams_back_by_its_bandwidth_and_delay(cli):
    """Only lower bounds, which a busy machine cannot break."""
    relay = cli.relay(cli.broker().address, "--bandwidth=1", "--delay=30", "--jitter=10")
    report = json.loads(cli.run("bench", "-n2", "-s20000", "--json").stdout)
    assert report["delivered"]["mb_per_s"] < 1 / 8
    assert report["latency_ms"]["p50"] > 2 * (30 - 10)
    assert relay.signal(signal.SIGTERM).wait() == 0
