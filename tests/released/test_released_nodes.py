"""Today's nodes beside the released code itself, as real processes, across a lossy relay.

The released package is taken from this repository's history, so the tests are skipped in a copy without it.
"""

import io
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from pubsub_udp import blocking
from tests.keys import MASTER
from tests.processes import Commands, wait_for
from tests.runtime.test_key_files import saved

RELEASE = "e1c78d8"
# Small readings are abridged and copied between new nodes, larger ones get symbols, and the largest are cut.
LINES = [f"{number} ".ljust(size, "x").encode() for number, size in enumerate([20, 20, 500, 20, 9000] * 8)]
BAD_LINK = "--loss=10", "--delay=15", "--duplicate=2", "--seed=1"

pytestmark = pytest.mark.xdist_group("released nodes")


@pytest.fixture(scope="module")
def released_package(tmp_path_factory):
    command = ["git", "archive", "--format=zip", RELEASE, "pubsub_udp"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"it needs commit {RELEASE}: {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


@pytest.fixture(params=["plain", "sealed"])
def key_file(request, tmp_path):
    return saved(tmp_path / "master.key", MASTER) if request.param == "sealed" else None


@pytest.fixture
def versions(released_package, key_file, tmp_path):
    """The command lines of both versions, by "old" and "new"."""
    with ExitStack() as stack:
        versions = {}
        for name in ("old", "new"):
            (tmp_path / name).mkdir()
            versions[name] = Commands(stack, tmp_path / name)
            versions[name].environment |= {"PUBSUB_UDP_KEY_FILE": str(key_file)} if key_file else {}
        versions["old"].command = [sys.executable, "-P", "-m", "pubsub_udp"]
        versions["old"].environment["PYTHONPATH"] = str(released_package)
        yield versions


def start_broker(cli, key_file, *flags):
    return cli.broker(*flags, *(["--key-file", key_file] if key_file else []))


def status(broker, key_file):
    with blocking.connect(broker.address, key_file=key_file) as client:
        return client.status()


def publish(cli, topic, address, *flags):
    result = cli.run("pub", topic, "-l", "--rate=100", "-b", address, *flags, input=b"\n".join(LINES))
    assert result.returncode == 0, result.stderr


def require_all_lines(subscriber, times=1):
    assert subscriber.wait() == 0
    assert subscriber.output.splitlines() == LINES * times and "missed" not in subscriber.log


def test_the_old_command_line_is_the_released_one(versions):
    assert b"--repair" not in versions["old"].run("pub", "--help").stdout
    assert b"--repair" in versions["new"].run("pub", "--help").stdout


@pytest.mark.parametrize("version", ["old", "new"])
def test_clients_of_both_versions_hear_each_other_at_a_broker_of_either(versions, key_file, version):
    old, new = versions.values()
    broker = start_broker(versions[version], key_file)
    relay = new.relay(broker.address, *BAD_LINK).address
    flags = "t", "-b", relay, f"--count={2 * len(LINES)}"
    subscribers = [old.sub(*flags), new.sub(*flags, "--repair=max"), new.sub(*flags, "--link=metered")]
    publish(old, "t", relay)
    publish(new, "t", relay, "--repair=max")
    for subscriber in subscribers:
        require_all_lines(subscriber, times=2)


@pytest.mark.parametrize(("hub_version", "edge_version"), [("old", "new"), ("new", "old")])
def test_brokers_of_both_versions_route_in_both_directions(versions, key_file, hub_version, edge_version):
    new = versions["new"]
    hub = start_broker(versions[hub_version], key_file, "--name=hub")
    relay = new.relay(hub.address, *BAD_LINK)
    edge = start_broker(versions[edge_version], key_file, "--name=edge", "--peer", relay.address)
    wait_for(
        lambda: all([row["up"] for row in status(each, key_file)["peers"]] == [True] for each in (hub, edge))
    )
    for topic, source, sink in (("up", edge, hub), ("down", hub, edge)):
        subscriber = new.sub(topic, "-b", sink.address, f"--count={len(LINES)}")
        publish(new, topic, source.address)
        require_all_lines(subscriber)


def test_released_nodes_pass_on_a_retained_message_and_a_released_broker_is_refused(versions, key_file):
    old, new = versions.values()
    hub = start_broker(old, key_file, "--name=hub")
    edge = start_broker(new, key_file, "--name=edge", "--peer", hub.address)
    wait_for(lambda: [row["up"] for row in status(hub, key_file)["peers"]] == [True])
    subscribers = [old.sub("t", "-b", each.address, f"--count={len(LINES)}") for each in (hub, edge)]
    publish(new, "t", edge.address, "--retain")
    for subscriber in subscribers:
        require_all_lines(subscriber)
    result = new.run("sub", "t", "--retained", "--count=1", "--json", "-b", edge.address)
    assert LINES[-1] in result.stdout and b'"retained": true' in result.stdout
    for command in (["pub", "t", "1", "--retain"], ["sub", "t", "--retained"]):
        result = new.run(*command, "-b", hub.address)
        assert result.returncode == 1 and b"older release, without retained messages" in result.stderr


@pytest.mark.parametrize("order", [("old", "new", "old"), ("new", "old", "new")], ids="-".join)
def test_a_ring_of_both_versions_outlives_its_founder(versions, key_file, order):
    members = []
    for name, version in zip("abc", order, strict=True):
        peers = [f"--peer={member.address}" for member in members[:1]]
        members.append(start_broker(versions[version], key_file, "--routing=ring", "--name", name, *peers))

    def is_whole(member):
        ring = status(member, key_file)["ring"]
        return ring["members"] == list("abc") and ring["restored"] and not ring["problem"]

    wait_for(lambda: all(map(is_whole, members)), "the ring")
    topics, address = [f"t/{number}" for number in range(12)], members[2].address
    versions["old"].sub("t/#", "--durable=d", "-b", address).signal(15).wait()
    with blocking.connect(address, key_file=key_file) as client:
        for topic in topics:
            client.publish(topic, topic)
    members[0].process.kill()
    subscriber = versions["old"].sub("t/#", "--durable=d", "-b", address, f"--count={len(topics)}")
    assert subscriber.wait() == 0 and sorted(subscriber.output.decode().split()) == sorted(topics)
