"""Linked brokers as real processes, and what `status` and `trace` show of them."""

import json
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from xml.etree import ElementTree

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pubsub_udp import blocking
from pubsub_udp.cli.decisions import describe
from tests.processes import free_address, wait_for


def status(broker):
    with blocking.connect(broker.address) as client:
        return client.status()


def await_links(count, *brokers):
    def is_whole(broker):
        network = status(broker)["network"]
        return network["ready"] and len(network["links"]) == count

    wait_for(lambda: all(map(is_whole, brokers)), f"{count} links")


def pair(cli, *flags):
    """Later commands call the second."""
    first = cli.broker("--name", "a", *flags)
    second = cli.broker("--name", "b", "--peer", first.address, *flags)
    await_links(1, first, second)
    return first, second


def start_trace(cli, *flags, **streams):
    tracer = cli.start("trace", *flags, **streams)
    tracer.said("tracing ")
    return tracer


def words(output):
    return [" ".join(line.split()) for line in output.decode().splitlines()]


@pytest.mark.parametrize("routing", ["advertise", "flood", "rendezvous"])
def test_brokers_start_in_any_order_and_a_one_shot_pub_crosses_them(cli, routing):
    middle = free_address()
    early = cli.broker("--name", "early", "--routing", routing, "--peer", middle)
    subscriber = cli.sub("news/#", "--where", "p > 1", "-C", "1")
    assert any(line.startswith(f"{middle} {middle} down") for line in words(cli.run("status").stdout))
    cli.broker("--name", "middle", "--routing", routing, listen=middle)
    late = cli.broker("--name", "late", "--routing", routing, "--peer", middle)
    await_links(2, early, late)
    for value in (1, 2):
        assert cli.run("pub", "news/a", f"p is {value}", "-a", f"p={value}").returncode == 0
    assert (subscriber.wait(), subscriber.output) == (0, b"p is 2\n")


def test_both_sides_say_that_their_routing_models_differ(cli):
    called = cli.broker("--name", "a")
    caller = cli.broker("--name", "b", "--routing", "flood", "--peer", called.address)
    assert caller.said("its routing model is ").startswith("advertise, and ours is flood")
    assert called.said("its routing model is ").startswith("flood, and ours is advertise")
    assert re.search(r"down .*give all brokers the same --routing", cli.run("status").stdout.decode())


def test_both_sides_say_that_a_name_is_in_use(cli):
    called = cli.broker("--name", "twin")
    caller = cli.broker("--name", "twin", "--peer", called.address)
    for broker in (called, caller):
        assert "its own --name" in broker.said("the name 'twin' is in use")


def test_a_request_crosses_to_its_server_and_evict_removes_its_route(cli):
    first, second = pair(cli)
    program = [sys.executable, "-c", "print(input().upper(), end='')"]
    server = cli.start("serve", "text.shout", "-b", first.address, "--name", "crier", "--", *program)
    server.said("serving ")
    tracer = start_trace(cli, "-C", "1")
    assert cli.run("request", "text.shout", "hello", "--name", "asker").stdout == b"HELLO"
    assert tracer.wait() == 0
    assert words(tracer.output)[0].endswith("b forwarded request 'text.shout' of asker to a")
    assert "crier a udp 0 text" in words(cli.run("status").stdout)
    assert (cli.run("evict", "crier").returncode, server.wait()) == (0, 1)
    wait_for(lambda: "crier" not in status(second)["network"]["clients"], "the route to go")


def test_trace_tells_each_decision_and_why(cli):
    first, _ = pair(cli, "--routing", "flood")
    as_text, as_json = start_trace(cli, "-C", "7"), start_trace(cli, "-C", "7", "--json")
    for name, least in (("wide", 10), ("narrow", 50)):
        cli.sub("t\x1b[2J", "--name", name, "--where", f"p > {least}")
    cli.run("pub", "t\x1b[2J", "x", "-a", "p=20", "--name", "far", "-b", first.address)
    cli.run("pub", "other", "x", "--name", "near")
    cli.run("request", "nothing", "--name", "asker")
    assert as_text.wait() == as_json.wait() == 0
    assert [re.sub(r"^\d\d:\d\d:\d\d\.\d{3} b ", "", line) for line in words(as_text.output)] == [
        r"stored subscription 't\x1b[2J' [p > 10] of wide",
        r"forwarded subscription 't\x1b[2J' [p > 10] of wide to a",
        r"stored subscription 't\x1b[2J' [p > 50] of narrow",
        r"covered subscription 't\x1b[2J' [p > 50] of narrow to a:"
        r" the link already carries t\x1b[2J where p > 10",
        r"delivered publication 't\x1b[2J' #1 of far to wide",
        "dropped publication 'other' #1 of near: no subscription matches",
        "dropped request 'nothing' of asker: nobody serves it",
    ]
    event = json.loads(as_json.output.splitlines()[4])
    assert event.pop("time") > 0
    assert event == {
        "broker": "b",
        "action": "delivered",
        "what": "publication",
        "topic": "t\x1b[2J",
        "client": "far",
        "first": 1,
        "last": 1,
        "to": "wide",
    }


def test_a_decision_about_a_batch_names_its_range():
    event = {"action": "forwarded", "what": "publication", "topic": "t", "first": 3, "last": 9, "to": "\n"}
    assert describe(event) == r"forwarded publication 't' #3-9 to \n"


def test_trace_ends_as_sub_does(cli):
    cli.broker()
    assert cli.run("trace", "-W", "0").returncode == 0
    result = cli.run("trace", "-W", "0", "-C", "1")
    assert (result.returncode, b"only 0 of 1 decisions" in result.stderr) == (1, True)
    assert start_trace(cli).signal(signal.SIGTERM).wait() == 0
    assert cli.run("trace", "--classic").returncode == 2


def test_a_trace_that_falls_behind_holds_nobody_back_and_counts_what_it_missed(cli, tmp_path):
    (tmp_path / "b.toml").write_text("queue-bytes = 1000\nstall-time = 1000")
    broker = cli.broker("--config", str(tmp_path / "b.toml"))
    tracer = start_trace(cli, "--keepalive", "60").signal(signal.SIGSTOP)
    with blocking.connect(broker.address) as client:
        for number in range(500):
            client.publish(f"{number:0200}", b"")
    tracer.signal(signal.SIGCONT)

    def accounted_for():
        missed = re.findall(r"missed (\d+) message.* on '\$trace': overflow", tracer.log)
        return sum(map(int, missed)) + tracer.output.count(b"\n")

    wait_for(lambda: accounted_for() == 3 * 500, "a line for each topic's stored, dropped and removed")
    assert tracer.signal(signal.SIGTERM).wait() == 3


def test_status_titles_the_tables_and_shows_peers(cli):
    first, _ = pair(cli)
    cli.start("pub", "stock", "-l", "--advertise", "p = *", "-b", first.address, stdin=subprocess.PIPE)
    cli.sub("stock", "--where", "p > 1", "--name", "s1")
    wait_for(lambda: b"Advertisements" in cli.run("status").stdout)
    shown = "\n".join(words(cli.run("status").stdout))
    assert "network: 2 broker(s), 1 link(s), 0 spare; advertise routing" in shown
    assert f"a {first.address} up, on tree" in shown
    assert re.search(r"T_A, or SRT.*\n.*\n.*\nstock p = \* a\n", shown)
    assert re.search(r"T_S, or PRT.*\n.*\n.*\nstock p > 1 s1\n", shown)


def test_status_and_metrics_show_the_rendezvous_broker_and_a_lost_peer(cli):
    first, second = pair(cli, "--routing", "rendezvous", "--metrics", "127.0.0.1:0")

    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(first.said("metrics at ")) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (sample.name.removeprefix("pubsub_udp_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    cli.sub("t")
    cli.run("pub", "t", "x", "--repeat", "3", "-b", first.address)
    assert b"rendezvous broker: a; this broker has made no" in cli.run("status").stdout
    shown = cli.run("status", "-b", first.address).stdout.decode()
    assert re.search(r"of 64 bits for 2 links; mean false-positive rate [\d.e-]+%\nwasted hops: 0 ", shown)
    samples = scrape()
    assert samples["peer_up", "b"] == samples["peer_on_tree", "b"] == 1
    assert (samples["peer_publications_sent_total", "b"], samples["network_brokers",]) == (3, 2)
    assert (
        samples["peer_control_sent_total", "b", "links"] and 0 < samples["bloom_false_positive_ratio",] < 0.01
    )

    second.signal(signal.SIGKILL)
    wait_for(lambda: scrape()["network_awaited_brokers",] == 1, "the peer to be missed")
    assert scrape()["peer_up", "b"] == 0
    assert b"cut off: b; " in cli.run("status", "-b", first.address).stdout
    assert b'label=" down"' in cli.run("status", "--dot", "-b", first.address).stdout


def test_dot_draws_tree_and_spare_links_and_keeps_names_as_they_are(cli):
    odd = 'c "x" \\N &lt; ü\\'
    first, second = pair(cli)
    third = cli.broker("--name", odd, "--peer", first.address, "--peer", second.address)
    cli.sub("t", "--name", "a", "-b", second.address)
    await_links(3, third)
    drawing = cli.run("status", "--dot").stdout
    assert (drawing.count(b" -- "), drawing.count(b"spare"), drawing.count(b"ellipse")) == (4, 1, 1)
    assert cli.run("status", "--dot", "--json").returncode == 2
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    picture = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg"], input=drawing))
    texts = [each.text.strip() for each in picture.iterfind(".//{*}text")]
    assert sorted(texts) == sorted(["a", "(root)", "b", odd, "a", "spare"])
