"""Captures of a ring's members. The copies between them are neither publications nor deliveries."""

from functools import cache

import pytest

from pubsub_udp.analysis.output.page import html_page
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from tests.analysis.without_spark import COUNTS, analysed, figures
from tests.capture.taps import tap

MEMBERS = ["a", "b", "c"]
ADDRESSES = {name: f"10.0.0.{n}" for n, name in enumerate([*MEMBERS, "pub", "plain", "durable"], 1)}
MESSAGES = 300


@cache
def run(kills_owner):
    """The frames by member, the topic's first owner, and how many frames each had when the stream began."""
    overlay = Overlay([("b", "a"), ("c", "a")], 1, Faults(delay=0.002), routing="ring")
    frames = {name: tap(overlay, host, ADDRESSES) for name, host in overlay.broker_hosts.items()}
    overlay.settle()
    publisher = overlay.client("pub", "a")
    readers = [
        overlay.client("plain", "b").subscribe("stock"),
        overlay.client("durable", "c").subscribe("stock", durable="archive"),
    ]
    overlay.run_for(2)
    (owner,) = (name for name in MEMBERS if overlay.status(name)["ring"]["owned"])
    before = {name: len(each) for name, each in frames.items()}
    for index in range(MESSAGES):
        payloads = [bytes(4000 if index % 50 == 0 else 64)]
        overlay.at(overlay.now + 0.01 * index, lambda payloads=payloads: publisher.publish("stock", payloads))
    if kills_owner:
        overlay.at(overlay.now + 1.005, lambda: overlay.kill_broker(owner))
    overlay.run_until(lambda: all(len(reader.messages) == MESSAGES for reader in readers))
    overlay.run_for(2)
    return frames, owner, before


def assert_links_are_told_apart(report):
    members = {ADDRESSES[name] for name in MEMBERS}
    kinds = set()
    for link in report["links"]:
        is_between_members = {link[end].rpartition(":")[0] for end in ("src", "dst")} <= members
        assert link["between_brokers"] == is_between_members, link
        kinds.add(is_between_members)
    assert kinds == {True, False}


@pytest.mark.parametrize("kills_owner", [False, True])
def test_each_message_counts_once_however_many_copies_it_has(tmp_path, kills_owner):
    report = analysed(tmp_path, run(kills_owner)[0], MEMBERS)
    # One ACK reaches only the dead owner, and its heir does not repeat what the subscriber has.
    deliveries = (2 * MESSAGES - 1, None) if kills_owner else (2 * MESSAGES, 0)
    assert [figures(topic, "name", *COUNTS) for topic in report["topics"]] == [
        ("stock", MESSAGES, *deliveries)
    ]
    assert report["hops"] == []
    assert_links_are_told_apart(report)
    assert "stock" in html_page(report)


def test_a_capture_that_starts_after_the_handshakes_still_knows_the_members_links(tmp_path):
    frames, owner, before = run(False)
    report = analysed(tmp_path, {owner: frames[owner][before[owner] :]}, [owner])
    assert_links_are_told_apart(report)
    assert [figures(topic, *COUNTS) for topic in report["topics"]] == [(MESSAGES, 2 * MESSAGES, 0)]


def test_a_member_that_only_holds_copies_shows_no_topic(tmp_path):
    frames, owner, _ = run(False)
    report = analysed(tmp_path, frames, [next(name for name in MEMBERS if name != owner)])
    assert report["topics"] == []
    assert_links_are_told_apart(report)
