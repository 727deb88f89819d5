"""Flags whose features are tested elsewhere reach those features."""

import json
import signal

from tests.analysis.without_spark import packets_of
from tests.processes import free_address, wait_for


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


def test_a_relay_holds_datagrams_back_by_its_bandwidth_and_delay(cli):
    """Only lower bounds, which a busy machine cannot break."""
    relay = cli.relay(cli.broker().address, "--bandwidth=1", "--delay=30", "--jitter=10")
    report = json.loads(cli.run("bench", "-n2", "-s20000", "--json").stdout)
    assert report["delivered"]["mb_per_s"] < 1 / 8
    assert report["latency_ms"]["p50"] > 2 * (30 - 10)
    assert relay.signal(signal.SIGTERM).wait() == 0
