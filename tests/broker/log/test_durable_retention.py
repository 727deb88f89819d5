"""Tests the limits of a store, and the gaps that they make."""

import pytest

from tests.broker.storing import Storing, numbered, told


def test_retention_by_count_is_told_exactly_and_once():
    world = Storing(retention_messages=10)
    world.make_durable("t")
    world.send(world.client("p", "b"), "t", numbered(0, 100))
    world.crash()
    reader = world.resume("t")
    assert (reader.payloads, told(reader)) == (numbered(90, 100), [("retention", 90)])
    assert world.resume("t").gaps == []


def test_retention_by_bytes_keeps_the_newest():
    world = Storing(retention_bytes=100_000)
    world.make_durable("t")
    publisher, payloads = world.client("p", "b"), numbered(0, 300, 1000)
    for payload in payloads:
        world.send(publisher, "t", [payload])
    assert 70_000 < world.stored_bytes <= 100_000
    reader = world.resume("t")
    assert reader.missed and reader.payloads == payloads[reader.missed :]


def test_retention_by_age_goes_on_across_a_restart_and_covers_history():
    world = Storing(retention_age=40, history=10)
    world.make_durable("t")
    publisher = world.client("p", "b")
    world.send(publisher, "t", numbered(0, 5))
    world.crash(pause=30)
    world.send(publisher, "t", numbered(5, 7))
    world.run_for(18)
    reader = world.resume("t")
    assert (reader.payloads, told(reader)) == (numbered(5, 7), [("retention", 5)])
    assert world.resume("t", durable=None, history=10).payloads == numbered(5, 7)


def test_the_limit_for_all_topics_cuts_the_largest():
    world = Storing(total_retention_bytes=100_000)
    world.make_durable("#")
    publisher = world.client("p", "b")
    for payload in numbered(0, 200, 1000):
        world.send(publisher, "large", [payload])
    world.send(publisher, "small", numbered(0, 5, 1000))
    world.run_for(1)
    assert world.stored_bytes <= 100_000
    reader = world.resume("#")
    assert {gap.topic for gap in reader.gaps} == {"large"}
    assert reader.missed + len(reader.messages) == 205


def test_the_limit_for_all_topics_holds_for_very_many_small_ones():
    world = Storing(total_retention_bytes=1_000_000)
    world.make_durable("#")
    publisher = world.client("p", "b")
    for _ in range(3):
        for number in range(2000):
            publisher.publish(f"t/{number}", [bytes(120)])
        world.run_until(lambda: publisher.is_flushed)
    world.run_for(1)
    assert world.status("b")["store"]["bytes"] <= 1_000_000


def test_a_filtered_one_is_told_of_a_gap_without_a_count():
    world = Storing(retention_messages=2)
    world.make_durable("t", where="n = 1")
    world.send(world.client("p", "b"), "t", numbered(0, 5), attributes={"n": 1})
    assert told(world.resume("t", where="n = 1")) == [("retention", None)]


def test_what_it_has_received_but_not_consumed_is_no_gap():
    world = Storing(retention_messages=10)
    reader = world.client("s", "b").subscribe("t", durable="d")
    reader.appetite = 0
    world.send(world.client("p", "b"), "t", numbered(0, 100))
    world.run_for(1)
    world.crash()
    world.run_for(5)
    reader.appetite = 100
    world.run_for(1)
    assert (reader.payloads, reader.gaps, world.unread()) == (numbered(0, 100), [], {"d": 0})


def test_a_gap_is_not_counted_again_after_a_crash():
    world = Storing(retention_messages=10)
    world.make_durable("t")
    world.send(world.client("p", "b"), "t", numbered(0, 100))
    reader = world.client("s", "b").subscribe("t", durable="d", wait=False)
    reader.appetite = 0
    world.run_for(1)
    world.crash()
    world.run_for(5)
    assert told(reader) == [("retention", 90)]


@pytest.mark.parametrize("durable", ["d", None])
def test_the_count_is_exact_for_a_subscriber_that_was_cut_off_during_a_restart(durable):
    world = Storing(retention_messages=10)
    reader, publisher = world.client("s", "b").subscribe("t", durable=durable), world.client("p", "b")
    world.link("s", "b").cut = True
    world.send(publisher, "t", numbered(0, 30))
    world.run_until(lambda: len(reader.messages) == 30)
    world.partition("s", "b")
    world.send(publisher, "t", numbered(30, 100))
    world.crash()
    world.partition("s", "b", cut=False)
    world.run_for(10)
    assert reader.payloads == numbered(0, 30) + numbered(90, 100)
    assert reader.missed == reader.messages[30].missed == 60
