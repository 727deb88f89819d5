"""The command line on hosts that are network namespaces, with real routes, firewalls and interfaces."""

import shutil
from contextlib import ExitStack
from itertools import count

import pytest

from tests.namespaces import Host
from tests.processes import wait_for

FAR, FAR6 = "10.2.0.2:50003", "[fd02::2]:50003"
FIREWALL = (
    "nft 'add table inet t; add chain inet t c {{ type filter hook {} priority 0; }}; add rule inet t c {}'"
)
needs_nft = pytest.mark.skipif(not shutil.which("nft"), reason="it needs nftables")


@pytest.fixture
def new_host(tmp_path):
    with ExitStack() as stack:
        numbers = count()
        yield lambda: Host(stack, tmp_path / f"host{next(numbers)}")


@pytest.fixture
def hosts(new_host):
    """A near host and a far one, with a router between them."""
    near, router, far = new_host(), new_host(), new_host()
    near.plug("eth0", "10.1.0.2/24 fd01::2/64", router, "near", "10.1.0.1/24 fd01::1/64")
    far.plug("eth0", "10.2.0.2/24 fd02::2/64", router, "far", "10.2.0.1/24 fd02::1/64")
    router.shell(
        "echo 1 > /proc/sys/net/ipv4/ip_forward",
        "echo 1 > /proc/sys/net/ipv6/conf/all/forwarding",
        "echo 0 > /proc/sys/net/ipv4/icmp_ratelimit",
    )
    for number, host in ((1, near), (2, far)):
        host.shell(f"ip route add default via 10.{number}.0.1", f"ip route add default via fd0{number}::1")
    return near, router, far


@pytest.mark.parametrize(
    ("where", "fault", "arguments", "reason", "cure"),
    [
        (0, "ip route del default", [FAR], "Network is unreachable", "no route to it; add one"),
        (0, "ip -6 route del default", [FAR6], "Network is unreachable", "no route to it; add one"),
        (0, "ip route del default", [FAR, "--classic"], "Network is unreachable", "no route to it; add one"),
        (0, "ip link set eth0 down", [FAR], "Network is unreachable", "bring the network interface up"),
        (0, "ip route add prohibit 10.2.0.2", [FAR], "Permission denied", "route to it is prohibited"),
        (0, "ip route add unreachable 10.2.0.2", [FAR], "No route to host", "marked unreachable"),
        (0, "ip route add blackhole 10.2.0.2", [FAR], "Invalid argument", "blackhole"),
        (0, "true", [FAR, "--bind", "127.0.0.1"], "Invalid argument", "--bind an address that reaches it"),
        (0, "true", [FAR6, "--bind", "[::1]"], "", "--bind an address that it can reach"),
        (0, "ip address add 10.9.0.2 dev eth0", [FAR, "--bind", "10.9.0.2"], "", "back to --bind 10.9.0.2"),
        (0, "ip link set eth0 mtu 500", [FAR], "MTU is 500 bytes", "raise the path's MTU to 540"),
        (1, "ip link set far mtu 500", [FAR], "MTU is 500 bytes", "raise the path's MTU to 540"),
        (1, "ip route add prohibit 10.2.0.2", [FAR], "10.1.0.1 reports: No route to host", "prohibits it"),
        (1, "ip route add prohibit fd02::2", [FAR6], "fd01::1 reports: Permission denied", "prohibits it"),
        (1, "ip link set far down", [FAR], "10.1.0.1 reports: Network is unreachable", "the routes to it"),
        (0, "echo 1 > /proc/sys/net/ipv4/ip_default_ttl", [FAR], "10.1.0.1 reports", "routing loop"),
        pytest.param(
            *(0, FIREWALL.format("output", "udp dport 50003 drop"), [FAR]),
            *("Operation not permitted", "firewall blocks it"),
            marks=needs_nft,
        ),
    ],
)
def test_a_client_is_told_the_systems_reason_and_the_cure(hosts, where, fault, arguments, reason, cure):
    if "--bind" in arguments:  # the datagrams may arrive, and only the answers be lost
        hosts[2].broker("--open", listen="[::]:50003")
    hosts[where].shell(fault)

    def is_told():
        result = hosts[0].run("pub", "t", "x", "--timeout", "0.4", "-b", *arguments)
        (line,) = result.stderr.decode().splitlines()
        assert result.returncode != 0
        assert "does not answer" in line or (reason in line and cure in line)  # an ICMP error may come late
        return reason in line and cure in line

    wait_for(is_told)


def test_the_mtu_that_the_error_advises_works(hosts):
    near, router, far = hosts
    router.shell("ip link set far mtu 1000")
    far.broker("--open", listen=FAR)
    assert near.run("pub", "t", "x" * 5000, "--mtu", "972", "-b", FAR).returncode == 0


@pytest.mark.parametrize("routing", ["flood", "ring"])
def test_a_peers_problem_follows_the_network_until_the_link_is_up(hosts, routing):
    def problem():
        return near.status("127.0.0.1:50003")["peers"][0]["problem"] or ""

    near, router, far = hosts
    far.broker("--open", "--routing", routing, listen=FAR)
    near.shell("ip route add prohibit 10.2.0.2")
    caller = near.broker("--open", "--routing", routing, "--peer", FAR, listen="0.0.0.0:50003")
    assert "Permission denied" in caller.said(f"no link to the peer {FAR}: ")
    if routing != "ring":  # a broker that has not joined its ring serves no client
        assert "route to it is prohibited" in problem()
    router.shell("ip link set far mtu 500")
    near.shell("ip route del prohibit 10.2.0.2")
    assert "raise the path's MTU to 540" in caller.said("MTU is 500 bytes")
    router.shell("ip link set far mtu 1500")
    wait_for(lambda: [row["up"] for row in far.status(FAR)["peers"]] == [True])
    wait_for(lambda: not problem())


def test_a_link_whose_path_shrinks_says_so_though_it_stays_up(hosts):
    near, router, far = hosts
    far.broker("--open", "--name", "far", listen=FAR)
    caller = near.broker("--open", "--peer", FAR, listen="0.0.0.0:50003")
    far.sub("t")
    router.shell("ip link set far mtu 500")
    near.start("pub", "t", "x" * 3000, "-b", "127.0.0.1")
    assert "MTU is 500 bytes" in caller.said("cannot send to the peer 'far'")
    assert "raise the path's MTU to 540" in near.status("127.0.0.1")["peers"][0]["problem"]


@pytest.mark.parametrize("is_small_at_first", [True, False])
def test_clients_and_peers_find_and_use_a_small_path(hosts, is_small_at_first):
    near, router, far = hosts
    router.shell(f"ip link set far mtu {576 if is_small_at_first else 1500}")
    far.broker("--open", listen=FAR)
    near.broker("--open", "--peer", FAR, listen="0.0.0.0:50003")
    subscriber = far.sub("t", "--count", "2")
    wait_for(lambda: near.status("127.0.0.1")["peers"][0]["up"])
    router.shell("ip link set far mtu 576")
    for broker in (FAR, "127.0.0.1"):
        assert near.run("pub", "t", "x" * 3000, "-b", broker).returncode == 0
    assert subscriber.wait() == 0 and subscriber.output.split() == [b"x" * 3000] * 2


def test_a_running_subscriber_says_why_it_cannot_reconnect(hosts):
    near, _, far = hosts
    far.broker("--open", listen=FAR)
    subscriber = near.sub("t", "--keepalive", "0.2", "-b", FAR)
    near.shell("ip route del default")
    assert "Network is unreachable" in subscriber.said(f"cannot send to {FAR}")


def test_clients_and_peers_follow_a_hosts_file(new_host):
    host = new_host()
    edge = host.broker("--peer", "hub.test", listen="127.0.0.1:50003")
    assert "cannot find the host 'hub.test'" in host.status(edge.address)["peers"][0]["problem"]
    host.set_names({"hub.test": "127.0.0.2"})
    old = host.broker(listen="127.0.0.2:50003")
    subscribers = [host.sub("t", "-b", broker) for broker in ("hub.test", edge.address)]
    old.process.terminate()
    old.wait()
    host.set_names({"hub.test": "127.0.0.3"})
    host.broker(listen="127.0.0.3:50003")
    host.start("pub", "t", "moved", "--repeat", "1000", "--rate", "5", "-b", "hub.test")
    wait_for(lambda: all(b"moved" in each.output for each in subscribers))


@pytest.fixture
def link_local(new_host):
    """Three hosts on one link, which each names and numbers differently. Their first interface is another."""
    switch, hosts = new_host(), [new_host() for _ in range(3)]
    switch.shell("ip link add bridge0 type bridge", "ip link set bridge0 up")
    for number, host in enumerate(hosts, 1):
        for decoy in range(number):
            host.plug(f"other{decoy}", "", switch, f"unused{number}{decoy}", "")
        host.plug(f"lan{number}", f"fe80::{number}/64", switch, f"port{number}", "")
        switch.shell(f"ip link set port{number} master bridge0")
    return hosts


@pytest.mark.parametrize("is_wildcard", [False, True])
def test_a_ring_on_link_local_addresses_serves_every_topic(link_local, is_wildcard):
    for number, host in enumerate(link_local, 1):
        listen = "[::]:50003" if is_wildcard else f"[fe80::{number}%lan{number}]:50003"
        peer = ["--peer", f"[fe80::1%lan{number}]"] if number > 1 else []
        host.broker("--open", "--routing", "ring", "--name", f"b{number}", *peer, listen=listen)
    host, first = link_local[2], "[fe80::1%lan3]:50003"
    wait_for(lambda: len(host.status(first)["ring"]["members"]) == 3)
    addresses = {row["name"]: row["address"] for row in host.status("[fe80::3%lan3]")["peers"]}
    assert addresses["b1"] == first and addresses["b2"].endswith("%lan3]:50003")
    # Through loopback, a client has no scope to go by.
    subscriber = host.sub("#", "-b", "[::1]" if is_wildcard else first)
    for topic in "abcd":
        assert host.run("pub", topic, f"<{topic}>", "-b", first).returncode == 0
    wait_for(lambda: all(f"<{topic}>".encode() in subscriber.output for topic in "abcd"))


def test_peers_with_the_same_link_local_address_on_two_links_are_told_apart(new_host):
    hub, peers = new_host(), []
    for name in ("east", "west"):
        host = new_host()
        hub.plug(name, "fe80::2/64", host, "eth0", "fe80::1/64")
        host.broker("--open", "--name", name, listen="[fe80::1%eth0]:50003")
        peers += ["--peer", f"[fe80::1%{name}]"]
    hub.broker("--open", *peers, listen="[::]:50003")
    expected = {name: f"[fe80::1%{name}]:50003" for name in ("east", "west")}
    wait_for(lambda: {r["name"]: r["address"] for r in hub.status("[::1]")["peers"] if r["up"]} == expected)


def test_listening_on_a_link_local_address_without_its_interface_names_the_cure(new_host):
    result = new_host().run("broker", "--open", "--listen", "[fe80::1]:50003")
    assert b"needs its network interface, as in [fe80::1%eth0]" in result.stderr
