"""Version 2 of the store keeps retained messages, sessions, groups and backlogs. Never change its folders."""

import shutil
from pathlib import Path

import pytest

from pubsub_udp.wire.mqtt.properties import Property
from tests.released.digests import digest_of
from tests.released.later_stores import SHAPES, WRITERS, site_on

RELEASED = Path(__file__).parent / "store_v2_sessions"


@pytest.fixture(params=SHAPES)
def site(request, tmp_path):
    shutil.copytree(RELEASED / request.param, tmp_path, dirs_exist_ok=True)
    with site_on(tmp_path, request.param, hours_later=3) as site:
        yield site
        assert [site.status(name)["store"]["damaged"] for name in site.brokers] == [0] * len(site.brokers)


def read(site, pattern, at="a", **options):
    reader = site.client("reader", at).subscribe(pattern, **options)
    site.run_for(3)
    assert (reader.subscribed.failure, reader.gaps) == (None, [])
    return reader


def test_the_files_are_those_that_were_released():
    assert digest_of(RELEASED) == "3e33fdb6f703f5de82112a31f244958abe67f9188c1019e179289f7b6b5d1bc9"


def test_retained_messages_are_there_and_cleared_ones_are_not(site):
    messages = read(site, "state/#", retained=True).messages
    assert [(each.topic, each.payload, each.attributes) for each in messages] == [
        ("state/door", b"shut", {"floor": 2})
    ]


def test_a_message_that_was_kept_for_nobody_is_there(site):
    assert read(site, "unread", since=4 * 3600).payloads == [b"kept"]


def test_an_mqtt_session_goes_on_with_its_exchange_and_its_backlog(site):
    service = site.mqtt("service")
    site.run_for(3)
    assert service.sessions_present == [True]
    assert {(each.payload, each.qos, each.is_duplicate) for each in service.messages} == {
        (b"in flight", 2, True),
        (b"waits", 1, False),
    }
    properties = service.messages[-1].properties
    assert (properties[Property.CONTENT_TYPE], properties[Property.SUBSCRIPTION_IDENTIFIER]) == (
        "text/plain",
        [7],
    )


def test_a_group_goes_on_with_what_was_not_acknowledged(site):
    assert read(site, "jobs/#", durable="writers", group_options=WRITERS).payloads == [b"held"]


def test_a_backlog_arrives_and_a_spools_repeat_does_not(site, tmp_path):
    sensor = site.sensor(tmp_path / "spool", hours_later=3)
    assert sensor.publisher.spooled == 1
    site.run_until(lambda: not sensor.publisher.spooled)
    sensor.stop()
    archive = read(site, "readings", max(site.brokers), durable="archive")
    assert archive.payloads == [b"spooled", b"behind the cut"]
