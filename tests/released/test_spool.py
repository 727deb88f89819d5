"""Folders that version 1 of the spool wrote keep opening, whole. Change the code, never these folders."""

import json
import shutil
from pathlib import Path

import pytest

from pubsub_udp.sim.volume import DATE
from tests.released.digests import digest_of
from tests.released.later_stores import LARGE, SPOOL_SIZE, Site

RELEASED = Path(__file__).parent / "spool_v1"
HOUR = 3600


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "spool")


def test_the_files_are_those_that_were_released():
    assert digest_of(RELEASED) == "58747f54a3240a643837217981226e3a4286c8e826ea3da1796b6582d3fafbee"


def test_its_messages_arrive_with_their_options_their_times_and_their_gaps(folder):
    site = Site([], seed=1)
    site.start_broker("a").core.wall_clock = lambda: DATE + HOUR + site.now
    reader = site.client("reader", "a").subscribe("#")
    sensor = site.sensor(folder / "waiting", hours_later=2, size=SPOOL_SIZE)
    site.run_until(lambda: not sensor.publisher.spooled)
    sensor.stop()

    got = [(each.topic, each.payload, each.attributes, each.time_uncertain) for each in reader.messages]
    assert sorted(got, key=lambda each: each[0]) == [
        ("commands", b"addressed", {}, False),
        ("größe", b"\0\xff", {"degrees": 21.5, "dry": True}, False),
        ("größe", b"without a date", {}, True),
        *[("images", LARGE, {}, False)] * 3,
        ("state", b"open", {}, False),
    ]
    assert {each.publisher for each in reader.messages} == {"probe"}
    # The simulator's messages are dated by its own clock, which began an hour after the spool's.
    times = [each.time for each in reader.messages if not each.time_uncertain]
    assert times == pytest.approx([33 - HOUR] * len(times), abs=1)
    assert {(each.topic, each.reason, each.count) for each in reader.gaps} == {
        ("images", "dropped from spool", 2),
        ("commands", "ttl expired", 1),
    }
    late = site.client("late", "a").subscribe("#", retained=True)
    site.run_for(1)
    assert late.payloads == [b"open"]


def test_what_was_set_aside_is_there(folder, cli):
    message = json.loads(cli.run("spool", folder / "set_aside", "--set-aside").stdout)
    assert (message["topic"], message["to"], message["payload"]) == ("orders", "absent", "for nobody")
