"""A ring of real processes, and what the verbs show of it."""

import json
import re
import shutil
import signal
import subprocess
import urllib.request
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pubsub_udp import blocking
from tests.cli.test_networks import start_trace, status, words
from tests.processes import Commands, wait_for

TOPICS = [f"t/{number}" for number in range(12)]


def metrics_of(broker):
    """By name, or by name and label values."""
    with urllib.request.urlopen(broker.said("metrics at ")) as response:
        families = text_string_to_metric_families(response.read().decode())
    found = {}
    for sample in (sample for family in families for sample in family.samples):
        name = sample.name.removeprefix("pubsub_udp_")
        found[(name, *sample.labels.values()) if sample.labels else name] = sample.value
    return found


def start_ring(cli, names):
    """Later commands call the last, which narrates."""
    members = {}
    for name in names:
        peers = [f"--peer={member.address}" for member in members.values()][:1]
        flags = ["--routing=ring", "--metrics=127.0.0.1:0", *peers, *["-v"] * (name == names[-1])]
        members[name] = cli.broker("--name", name, *flags)

    def is_whole(member):
        ring = status(member)["ring"]
        return ring["members"] == list(names) and ring["restored"] and not ring["problem"]

    wait_for(lambda: all(map(is_whole, members.values())), "the ring")
    return members


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ExitStack() as stack:
        cli = Commands(stack, tmp_path_factory.mktemp("ring"))
        members = start_ring(cli, "abc")
        with blocking.connect(members["a"].address) as client:
            for topic in TOPICS:
                client.publish(topic, "hello")
        wait_for(
            lambda: len((ring := status(members["c"])["ring"])["owned"] + ring["backed_up"]) == len(TOPICS)
        )
        yield cli, members


def topic_of(member):
    return status(member)["ring"]["owned"][0]


def test_status_shows_members_neighbours_and_whose_topics_are_here(shared):
    cli, members = shared
    ring = json.loads(cli.run("status", "--json").stdout)["ring"]
    assert {ring["predecessor"], ring["successor"]} == {"a", "b"}
    shown = words(cli.run("status").stdout)
    assert f"ring: 3 member(s), epoch {ring['epoch']}; copies of each topic: 3" in shown
    for side in ("predecessor", "successor"):
        assert any(line.startswith(f"{ring[side]} {members[ring[side]].address} {side} up") for line in shown)
    owned, _, backed_up = "\n".join(shown).partition("backed-up topic")
    assert sorted(re.findall(r"^t/\d+", owned, re.MULTILINE)) == ring["owned"] != []
    assert re.findall(r"^t/\d+", backed_up, re.MULTILINE) == ring["backed_up"] != []


def test_status_keeps_a_ring_up_to_date(shared):
    cli, _ = shared
    watcher = cli.start("status", "--watch", "--interval", "0.05")
    wait_for(lambda: b"msg/s" in watcher.output)
    assert watcher.signal(signal.SIGTERM).wait() == 0
    assert watcher.output.count(b"ring: 3 member(s)") >= 2


def test_the_drawing_closes_the_circle(shared):
    cli, _ = shared
    drawing = cli.run("status", "--dot").stdout
    sides = re.findall(rb"(b\d) -- (b\d)", drawing)
    assert sorted(one for one, _ in sides) == sorted(other for _, other in sides) == [b"b0", b"b1", b"b2"]
    if shutil.which("dot"):
        assert b"backs up" in subprocess.run(["dot", "-Tsvg"], input=drawing, capture_output=True).stdout


def test_the_members_metrics_account_for_every_topic(shared):
    metrics = [metrics_of(member) for member in shared[1].values()]
    assert sum(each["ring_owned_topics"] for each in metrics) == len(TOPICS)
    assert [metrics[0][key] for key in ("ring_members", "ring_serving", ("peer_up", "b"))] == [3, 1, 1]


def test_topic_list_gathers_from_all_members(shared):
    assert shared[0].run("topic", "list").stdout.decode().split() == sorted(TOPICS)


def test_trace_tells_of_the_member_that_it_was_given(shared):
    cli, members = shared
    topic = topic_of(members["c"])
    tracer = start_trace(cli)
    assert cli.run("pub", topic, "x", "-b", members["a"].address).returncode == 0
    wait_for(lambda: re.search(rf" c dropped .*'{topic}'", tracer.output.decode()))
    assert tracer.signal(signal.SIGTERM).wait() == 0


def test_verbose_puts_the_packets_of_a_ring_into_words(shared):
    narrator = shared[1]["c"]
    assert re.search(r"REDIRECT .*epoch \d+: 'a, b, c'", narrator.log)
    assert re.search(r"COPY .*epoch \d+: 1 message\(s\) of 't/\d+' from offset 0", narrator.log)
    assert re.search(r"HELD .*epoch \d+: up to version \d+", narrator.log)


def test_evict_reaches_a_client_at_any_member(shared):
    cli, members = shared
    victim = cli.sub(topic_of(members["a"]), "--name", "victim", "-b", members["a"].address)
    assert cli.run("evict", "victim").returncode == 0
    assert victim.wait() == 1 and "evicted" in victim.log
    assert cli.run("evict", "nobody").returncode == 1


def test_the_terminals_follow_a_topic_to_its_owner(shared):
    cli, members = shared
    topic = topic_of(members["a"])
    subscriber = cli.start("subscriber", stdin=subprocess.PIPE)
    subscriber.process.stdin.write(f"subscribe {topic}\n".encode())
    subscriber.process.stdin.flush()
    wait_for(lambda: "Subscription successful." in subscriber.output.decode() + subscriber.log)
    result = cli.run("publisher", input=f"publish {topic} rain\ntopics\nstats\n".encode())
    said = (result.stdout + result.stderr).decode()
    assert "ACK of PUBLICATION" in said and "Publication successful." in said and TOPICS[-1] in said
    wait_for(lambda: f"[{topic}] rain" in subscriber.output.decode())
    subscriber.process.stdin.close()
    assert subscriber.wait() == 0


def test_a_classic_client_is_told_why_it_is_refused(shared):
    result = shared[0].run("pub", "--classic", TOPICS[0], "x")
    assert result.returncode == 1 and b"in a ring" in result.stderr


def test_a_member_without_a_majority_says_so_everywhere(cli):
    members = start_ring(cli, "ab")
    members["a"].signal(signal.SIGKILL).wait()
    members["b"].said("a minority confirms nothing")
    shown = words(cli.run("status").stdout)
    assert any(line.startswith("problem: ") and "reaches 1 of the ring's 2" in line for line in shown)
    assert any(line.startswith(f"a {members['a'].address} predecessor, successor down") for line in shown)
    assert b"color=red" in cli.run("status", "--dot").stdout
    assert metrics_of(members["b"])["ring_serving"] == 0
