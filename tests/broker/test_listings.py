"""The status and the lists are made a slice at a time, and come out as if they had been made at once."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.broker import admin as own_commands
from pubsub_udp.broker import listings, requests
from pubsub_udp.broker.background import SLICE
from pubsub_udp.broker.lazy_tables import CHUNK, LazyDict, LazyList, in_order, json_pieces, materialize
from pubsub_udp.broker.status import shortened, status
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code
from tests.inspection import create_topics, topics_of


def ask(client, command, world):
    return client.outcome(client.node.command(command, b"", world.now))


def with_topics(count, **settings):
    world = World(**settings)
    create_topics(world.broker, (f"t/{number}" for number in range(count)))
    return world


def made_lazy(value):
    if isinstance(value, dict):
        return LazyDict([None, *((key, made_lazy(each)) for key, each in value.items())])
    return LazyList([*map(made_lazy, value), None]) if isinstance(value, list) else value


VALUES = st.recursive(
    st.integers() | st.text() | st.booleans() | st.just(["long"] * (CHUNK + 1)),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_the_pieces_of_a_document_join_to_its_json(document):
    for form in (document, made_lazy(document)):
        assert json.loads("".join(text for _, text in json_pieces(form))) == document
    assert materialize(made_lazy(document)) == document


def test_a_long_list_inside_a_row_is_encoded_in_short_pieces():
    pieces = list(json_pieces([{"lines": ["pattern"] * 50_000}]))
    assert max(text.count("pattern") for _, text in pieces) <= CHUNK
    assert sum(work for work, _ in pieces) >= 50_000


def test_names_are_sorted_across_runs():
    names = [str(number * 7919 % 10_007) for number in range(10_007)]
    wanted = sorted(name for name in names if "7" in name)
    assert materialize(LazyList(in_order(names, lambda name: "7" in name))) == wanted


def test_lazy_tables_are_cut_like_plain_ones():
    rows = [{"lines": list("abcdefgh")}] * 9

    def document(as_list, as_dict):
        return {
            "routes": as_list(rows),
            "network": {"clients": as_dict(dict.fromkeys("abcdefg", "x").items())},
        }

    text = "".join(text for _, text in json_pieces(shortened(document(LazyList, LazyDict), 3)))
    assert json.loads(text) == shortened(document(list, dict), 3)
    assert json.loads(text)["cut"] == {"routes": 9, "routes.lines": 8, "network.clients": 7}


@pytest.mark.parametrize("command", [control.STATUS, control.LIST_TOPICS])
def test_one_poll_makes_only_a_slice_of_a_long_answer(command, monkeypatch):
    world = with_topics(10 * SLICE)
    written, per_poll = [], []
    pieces, advance = own_commands.json_pieces, world.broker.core.context.jobs.advance

    def noting_pieces(document):
        for work, text in pieces(document):
            written.append(text.count('"t/'))
            yield work, text

    def noting_advance(now):
        advance(now)
        per_poll.append(sum(written))
        written.clear()

    monkeypatch.setattr(own_commands, "json_pieces", noting_pieces)
    monkeypatch.setattr(world.broker.core.context.jobs, "advance", noting_advance)
    found = json.loads(ask(world.client("c"), command, world).body)
    assert sum(per_poll) == 10 * SLICE and max(per_poll) <= SLICE + CHUNK
    if command == control.STATUS:
        assert found["topics"] == world.broker.status(world.now)["topics"]
    else:
        assert found == sorted(topics_of(world.broker))


@pytest.mark.parametrize("routing", ["advertise", "flood", "rendezvous", "ring"])
def test_the_tables_may_change_at_any_point_of_a_status(routing, monkeypatch):
    monkeypatch.setattr("pubsub_udp.broker.lazy_tables.CHUNK", 1)
    overlay = Overlay([("b", "a")], routing=routing, stores=True)
    overlay.settle()
    clients = []

    def replace_a_client(number):
        client = overlay.client(f"c{number}", "ab"[number % 2])
        client.subscribe(f"t{number}", "all/#", durable=f"d{number}" * (number % 5 == 0) or None)
        client.outcome(client.node.server.offer(f"run{number}", overlay.now))
        client.publish(f"all/{number}", [b""])
        overlay.run_until(lambda: client.is_flushed)
        clients.append(client)
        if len(clients) > 4:
            clients.pop(0).close()

    for number in range(4):
        replace_a_client(number)
    readings = [json_pieces(status(overlay.brokers["a"].core, overlay.now)) for _ in range(8)]
    texts = [""] * len(readings)
    for number in range(4, 24):
        for speed, reading in enumerate(readings):
            texts[speed] += "".join(text for _, (_, text) in zip(range(7 * speed + 3), reading, strict=False))
        replace_a_client(number)
    for text, reading in zip(texts, readings, strict=True):
        found = json.loads(text + "".join(rest for _, rest in reading))
        assert found.keys() == overlay.status("a").keys()
        assert {row["name"] for row in found["clients"]} <= {row["client"] for row in found["routes"]}


def test_a_client_with_many_requests_does_not_hold_up_anothers(monkeypatch):
    world = with_topics(2 * SLICE)
    greedy, modest = world.client("greedy"), world.client("modest")
    world.run_for(0.1)
    made, make = [], requests.make_listing
    monkeypatch.setattr(requests, "make_listing", lambda *args: made.append(args[2].name) or make(*args))
    open_requests = [
        client.node.command(control.LIST_TOPICS, b"", world.now) for client in [greedy] * 10 + [modest]
    ]
    world.run_until(lambda: all(each.outcome for each in open_requests))
    assert {each.outcome.code for each in open_requests} == {Code.OK} and made.index("modest") <= 2


def test_the_requests_that_wait_for_their_turn_are_bounded(monkeypatch):
    monkeypatch.setattr(listings, "MAX_WAITING", 3)
    world = with_topics(2 * SLICE)
    client = world.client("c")
    world.run_for(0.1)
    open_requests = [client.node.command(control.STATUS, b"", world.now) for _ in range(6)]
    world.run_until(lambda: all(each.outcome for each in open_requests))
    assert [each.outcome.code for each in open_requests] == [Code.OK] * 4 + [Code.LIMIT] * 2


def test_a_list_of_topics_that_is_too_long_is_refused_with_a_way_out(monkeypatch):
    monkeypatch.setattr(own_commands, "MAX_MESSAGE", 2000)
    world = with_topics(500)
    outcome = ask(world.client("c"), control.LIST_TOPICS, world)
    assert outcome.code == Code.LIMIT and "pubsub-udp status" in outcome.text
