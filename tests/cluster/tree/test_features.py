"""Tests that the features of one broker also work across several."""

import json

import pytest

from pubsub_udp.client.classic import ClassicClient
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.errors import Evicted, Replaced, Unconfirmed
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.faults import Faults
from pubsub_udp.wire.control import Code
from tests.cluster.tree.graphs import advertise, assert_tables_empty, in_every_model, line, sent, settled
from tests.traffic import numbered, publish_steadily

STAR = [("a", "hub"), ("b", "hub"), ("c", "hub")]


def serve(overlay, client, name, answer=None):
    client.outcome(client.node.server.offer(name, overlay.now))
    calls, take_turn = client.node.server.offers[name].calls, client.host.before_poll

    def reply():
        take_turn()
        while calls and answer:
            calls.popleft().reply(Code.OK, answer, overlay.now)

    client.host.before_poll = reply


def request(overlay, client, name, argument=b""):
    overlay.run_until(lambda: client.node.is_connected)
    return client.outcome(client.node.command(name, argument, overlay.now))


def route(overlay, at, client):
    return next((row for row in overlay.status(at)["routes"] if row["client"] == client), None)


@in_every_model
def test_subscribe_waits_for_a_covering_subscription_that_is_still_on_its_way(routing):
    overlay = line("abc", routing=routing)
    publisher = overlay.client("p", "a")
    advertise(publisher, overlay, "t")
    wide, narrow = overlay.client("wide", "c"), overlay.client("narrow", "c")
    overlay.run_for(1)
    overlay.link("b", "a").faults = Faults(delay=0.4)
    wide.subscribe("#", wait=False)
    overlay.run_for(0.01)
    reader = narrow.subscribe("t", where="n > 1")
    publisher.publish("t", [b"x"], attributes={"n": 2})
    overlay.run_for(2)
    assert reader.payloads == [b"x"]


@pytest.mark.parametrize("routing", ["advertise", "flood"])
def test_nothing_is_missed_while_a_covering_subscription_goes(routing):
    overlay = line("abc", routing=routing, faults=Faults(delay=0.01, loss=0.1))
    publisher, client = overlay.client("p", "a"), overlay.client("s", "c")
    advertise(publisher, overlay, "t")
    wide, narrow = client.subscribe("#"), client.subscribe("t", where="n > 1")
    assert [row["topic"] for row in overlay.status("a")["subscriptions"]] == ["#"]
    publish_steadily(overlay, publisher, "t", numbered(500), 0.001, attributes={"n": 2})
    overlay.at(overlay.now + 0.2, lambda: client.unsubscribe(wide))
    overlay.run_for(5)
    assert narrow.payloads == numbered(500)
    assert [row["filter"] for row in overlay.status("a")["subscriptions"]] == ["n > 1"]


def test_a_line_exists_only_on_the_path_that_needs_it_and_goes_with_its_client():
    overlay = settled(STAR)
    first, second = overlay.client("s1", "a", nice=3), overlay.client("s2", "a")
    first.subscribe("t"), second.subscribe("t")
    assert route(overlay, "hub", "s1")["lines"] == []
    publisher = overlay.client("p", "b")
    advertise(publisher, overlay, "t")
    assert route(overlay, "b", "s1") == {
        "client": "s1",
        "via": "hub",
        "link": "udp",
        "hordes": [],
        "nice": 3,
        "lines": ["t"],
    }
    assert route(overlay, "c", "s1")["lines"] == []
    assert request(overlay, publisher, "$evict", b"s1").code == Code.OK
    overlay.run_for(1)
    assert isinstance(first.node.failure, Evicted)
    assert not any(route(overlay, at, "s1") for at in overlay.brokers)
    assert route(overlay, "b", "s2")["lines"] == ["t"]
    assert request(overlay, publisher, "$evict", b"s1").code == Code.NO_SUCH_CLIENT
    overlay.kill(second.host)
    publisher.close()
    overlay.run_for(125)
    assert_tables_empty(overlay)


@in_every_model
def test_a_request_goes_to_its_servers_in_turn_and_the_reply_only_back(routing):
    overlay = settled(STAR, routing=routing)
    caller = overlay.client("caller", "a")
    assert request(overlay, caller, "math.add").code == Code.NO_SERVER
    serve(overlay, overlay.client("one", "b"), "math.add", b"one")
    assert route(overlay, "a", "one")["hordes"] == ["math"]
    watcher = overlay.client("watcher", "hub").subscribe("$trace")
    assert request(overlay, caller, "math.add").body == b"one"
    overlay.run_for(0.1)
    assert [(each["what"], each["to"]) for each in map(json.loads, watcher.payloads)] == [
        ("request", "b"),
        ("reply", "a"),
    ]
    serve(overlay, overlay.client("two", "c"), "math.add", b"two")
    assert sorted(request(overlay, caller, "math.add").body for _ in range(4)) == [b"one"] * 2 + [b"two"] * 2


def test_a_request_fails_when_its_way_is_cut():
    overlay = line("abc")
    serve(overlay, overlay.client("server", "c"), "slow")
    overlay.at(overlay.now + 1, lambda: overlay.partition("b", "c"))
    outcome = request(overlay, overlay.client("caller", "a"), "slow")
    assert outcome.code == Code.FAILED and "may have run" in outcome.text


@in_every_model
def test_an_addressed_message_takes_one_way_and_keeps_its_place(routing):
    overlay = settled(STAR, routing=routing, rendezvous="hub")
    chosen, other = overlay.client("chosen", "b").subscribe("t"), overlay.client("other", "c").subscribe("t")
    overlay.client("deaf", "c").subscribe("u")
    publisher = overlay.client("p", "a")
    for payload, to in [(b"1", None), (b"2", "chosen"), (b"3", "deaf"), (b"4", "nobody"), (b"5", None)]:
        publisher.publish("t", [payload], to=to)
    overlay.run_until(lambda: publisher.is_flushed)
    overlay.run_for(0.1)
    assert (chosen.payloads, other.payloads) == ([b"1", b"2", b"5"], [b"1", b"5"])
    assert sent(overlay, "hub", "b") == 3 and not other.gaps
    with pytest.raises(Unconfirmed, match="no client named 'deaf'") as failure:
        publisher.node.publisher.reached(publisher.node.publisher.mark())
    assert [message.payload for message in failure.value.messages] == [b"3", b"4"]


@in_every_model
def test_history_comes_from_every_broker_and_joins_the_live_messages(routing):
    overlay = settled(STAR, routing=routing, faults=Faults(delay=0.01, loss=0.05))
    first, second, late = overlay.client("p1", "a"), overlay.client("p2", "b"), overlay.client("s", "c")
    late.outcome(late.node.create_topic("t", overlay.now, history=6))
    for number in range(8):
        client = (first, second)[number % 2]
        client.publish("t", [b"%d" % number], attributes={"n": number})
        overlay.run_for(0.5)
    readers = [
        late.subscribe("t", history=3),
        late.subscribe("#", history=99),
        late.subscribe("t", history=2, where="n < 6"),
    ]
    overlay.run_for(1)
    assert [reader.payloads for reader in readers] == [numbered(8)[5:], numbered(8)[2:], [b"4", b"5"]]
    publish_steadily(overlay, first, "t", numbered(1000, start=8), 0.002)
    overlay.run_for(0.5)
    reader = late.subscribe("t", history=5)
    overlay.run_for(5)
    assert reader.payloads == numbered(1008)[-len(reader.payloads) :] and not reader.gaps


@in_every_model
def test_the_strongest_publisher_of_the_whole_network_owns_a_topic(routing):
    overlay = settled(STAR, routing=routing)
    reader = overlay.client("s", "c").subscribe("t")
    weak, strong = overlay.client("weak", "a"), overlay.client("strong", "b")
    advertise(weak, overlay, "t", strength=1), advertise(strong, overlay, "t", strength=9)

    def heard():
        reader.messages.clear()
        weak.publish("t", [b"weak"]), strong.publish("t", [b"strong"])
        overlay.run_for(0.5)
        return reader.payloads

    assert heard() == [b"strong"]
    assert {row["name"]: row["owner"] for row in overlay.status("c")["topics"][0]["publishers"]} == {
        "weak": False,
        "strong": True,
    }
    overlay.partition("strong", "b")
    overlay.run_for(4)
    assert heard() == [b"weak"]
    overlay.partition("strong", "b", cut=False)
    overlay.run_for(3)
    assert heard() == [b"strong"] and not reader.gaps


@in_every_model
def test_a_slow_subscriber_slows_only_its_own_topic_on_a_shared_link(routing):
    overlay = line("abc", routing=routing, queue_bytes=100_000, stall_time=1000)
    slow, quick = overlay.client("slow", "c").subscribe("bulk"), overlay.client("quick", "c").subscribe("t")
    slow.appetite = 0
    publisher = overlay.client("p", "a")
    publisher.publish("bulk", numbered(2000, 10_000))
    overlay.run_for(2)
    assert publisher.unpublished and overlay.brokers["c"].counters().queued_bytes < 5_000_000
    overlay.client("q", "a").publish("t", numbered(500, 10_000))
    overlay.run_until(lambda: len(quick.messages) == 500, within=1)
    slow.appetite = float("inf")
    overlay.run_until(lambda: len(slow.messages) == 2000)
    assert not slow.gaps


@in_every_model
def test_classic_clients_topics_presence_and_wills_reach_across(routing):
    overlay = line("abc", routing=routing, strict_topics=True)
    admin = overlay.client("admin", "b")
    admin.outcome(admin.node.create_topic("t", overlay.now))
    presence = admin.subscribe("$clients/#")
    old_ones = [
        SimulatedClient(
            overlay, ClassicClient(ClientSettings(name=at), [(at, 50003)], overlay.random), (f"old-{at}", 1)
        )
        for at in "ac"
    ]
    classic, modern = old_ones[1].subscribe("t"), overlay.client("s", "c").subscribe("t")
    old_ones[0].publish("t", [b"old"])
    doomed = overlay.client("doomed", "a")
    doomed.outcome(doomed.node.leave_will("t", b"gone", overlay.now))
    overlay.kill(doomed.host)
    overlay.run_for(5)
    assert classic.payloads == modern.payloads == [b"old", b"gone"]
    events = [(each["client"], each["reason"]) for each in map(json.loads, presence.payloads)]
    assert events == [("s", "connected"), ("doomed", "connected"), ("doomed", "away")]
    assert request(overlay, admin, "$drop", b"t").code == Code.OK
    assert not any(overlay.status(at)["topics"] for at in "abc")


def test_a_name_is_one_clients_in_the_whole_network():
    overlay = line("abc")
    first = overlay.client("same", "a")
    first.subscribe("t")
    second = overlay.client("same", "c")
    overlay.run_for(1)
    assert isinstance(first.node.failure, Replaced) and second.node.failure is None
    assert route(overlay, "a", "same")["via"] == "b"


def test_a_trace_gives_each_decision_with_its_reason():
    overlay = line("ab", routing="flood")
    watcher = overlay.client("watcher", "b").subscribe("$trace")
    overlay.client("s1", "b").subscribe("t", where="n > 1")
    overlay.client("s2", "b").subscribe("t", where="n > 5")
    for at, number in (("a", 3), ("b", 0)):
        overlay.client(f"p{at}", at).publish("t", [b"x"], attributes={"n": number})
        overlay.run_for(0.1)
    events = [
        (each["action"], each["client"], each.get("to"), each.get("why"))
        for each in map(json.loads, watcher.payloads)
    ]
    assert events == [
        ("stored", "s1", None, None),
        ("forwarded", "s1", "a", None),
        ("stored", "s2", None, None),
        ("covered", "s2", "a", "the link already carries t where n > 1"),
        ("delivered", "pa", "s1", None),
        ("dropped", "pb", None, "no subscription matches"),
    ]


@in_every_model
def test_arrivals_cross_no_link_while_nobody_watches_them(routing):
    overlay = line("abc", routing=routing)
    overlay.client("one", "c").subscribe("t")
    overlay.run_for(1)
    assert sent(overlay, "c", "b") == 0


def test_an_eviction_whose_link_fails_is_not_reported_as_done():
    overlay = settled(STAR, routing="flood")
    victim, admin = overlay.client("s", "a"), overlay.client("admin", "b")
    overlay.run_for(1)
    overlay.partition("a", "hub")
    outcome = request(overlay, admin, "$evict", b"s")
    assert (outcome.code, victim.node.failure) == (Code.FAILED, None)
    assert "the link to the broker 'a' was lost" in outcome.text
