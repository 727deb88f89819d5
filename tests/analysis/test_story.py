import json
import re
from functools import cache

import pytest
from click.testing import CliRunner

from pubsub_udp.cli.analyze import analyze
from pubsub_udp.errors import CaptureError
from tests.analysis.staged import Stage
from tests.analysis.without_spark import packets_of

pytestmark = pytest.mark.xdist_group("verdicts")


@cache
def run():
    """Message 26 is small, and its first datagram to `sub` is lost. Message 51 has fragments."""
    stage = Stage(
        {"pub": 0.01, "sub": 0.02, "sub2": 0.01}, seconds=0, repair="off", overflow="drop", queue_bytes=50_000
    )
    for n in range(200):
        size = 3000 if n == 50 else 20 if n < 50 else 1000
        stage.at(n / 25, lambda size=size: stage.clients["pub"].publish("stock", [bytes(size)]))
    stage.outage("sub", 1, 0.02, (True,))
    stage.outage("sub2", 3, 4.5)
    return stage.play(12)


def story(folder, message, *options):
    arguments = [*run().files(folder), "--message", message, *options]
    return CliRunner().invoke(analyze, arguments, catch_exceptions=False, standalone_mode=False).stdout


def test_a_story_names_the_frames_of_a_loss_and_of_its_resend(tmp_path):
    (told,) = json.loads(story(tmp_path, "stock:26", "--json"))["stories"]
    steps = [step for step in told["steps"] if step["client"] == "sub"]
    assert [(step["kind"], step["fate"]) for step in steps][:2] == [("sent", "lost"), ("resent", "arrived")]
    packets = packets_of(*run().files(tmp_path))
    carrying = {each["frame"] for each in packets if each["first_index"] == 26}
    assert {step["frame"] for step in told["steps"]} == carrying
    (ack,) = (each for each in packets if each["frame"] == steps[1]["ack_frame"] and each["ack_largest"])
    assert ack["ack_largest"] >= steps[1]["number"]
    latencies = {each["subscriber"]: each["latency_ms"] for each in told["deliveries"]}
    assert latencies["sub2"] == pytest.approx(20, abs=1) and latencies["sub"] > 60


def test_a_story_has_every_fragment_of_a_large_message(tmp_path):
    (told,) = json.loads(story(tmp_path, "stock:51", "--json"))["stories"]
    parts = [step["bytes"] for step in told["steps"] if step["client"] == "pub"]
    assert len(parts) == 3 and parts[0][0] == 0 and parts[-1][1] > 3000


def test_a_story_says_who_did_not_get_the_message_and_why(tmp_path):
    text = story(tmp_path, "stock:130")
    assert 'given up on the way from the broker to "sub2", with the reason overflow' in text
    assert 'does not show it reaching "sub2"' in text and 'Outage: "sub2"' in text and 'reached "sub"' in text


@pytest.mark.parametrize(
    ("message", "complaint"), [("stok:1", 'it has "stock"'), ("stock:999", "carries message 999")]
)
def test_a_message_that_is_not_there_is_an_error(tmp_path, message, complaint):
    with pytest.raises(CaptureError, match=complaint):
        story(tmp_path, message)


def test_a_story_says_that_a_message_waited_in_the_socket_of_a_subscriber_that_stood_still(tmp_path):
    stage = Stage({"pub": 0.01, "sub": 0.01, "sub2": 0.01}, traffic="light", seconds=8)
    stage.stall("sub", 2, 2.5)
    arguments = [*stage.play().files(tmp_path), "--message", "stock:13"]
    lines = CliRunner().invoke(analyze, arguments, standalone_mode=False).stdout.splitlines()
    assert ['reached "sub" ' in line for line in lines if "at its socket" in line] == [True]


def test_the_link_between_brokers_alone_shows_how_late_messages_were(tmp_path):
    """That is all that a capture has where the clients speak MQTT."""
    stage = Stage({"pub": 0.01, "sub": 0.01}, seed=1, topology="network", traffic="light", seconds=8)
    for pair in (("b", "a"), ("c", "b")):
        stage.outage(pair, 2, 2)
    capture = stage.play()
    for frames in capture.frames.values():
        frames[:] = [each for each in frames if {each[1][0], each[2][0]} <= set(stage.brokers)]

    def shown(*options):
        result = CliRunner().invoke(analyze, [*capture.files(tmp_path), *options], standalone_mode=False)
        return " ".join(result.stdout.split())

    assert re.search(r"reached broker .* and the slowest in 2\.\d+ s", shown())
    assert re.search(r'to broker "\w", when its batch was [12]\.\d+ s old', shown("--message", "stock:12"))
