import json
import os
import pty
import signal
import subprocess
from random import Random

import pytest

from tests.processes import free_address, wait_for


def lines(count, size=0):
    return b"".join((b"line %d" % number).ljust(size, b".") + b"\n" for number in range(count))


def test_20000_lines_cross_two_very_bad_links_unchanged(cli):
    relay = cli.relay(
        cli.broker().address, "--loss=20", "--duplicate=5", "--reorder=10", "--seed=1", "--json"
    )
    subscriber = cli.sub("t", "-C", "20000")
    assert cli.run("pub", "t", "-l", input=lines(20_000, 40)).returncode == 0
    assert (subscriber.wait(), subscriber.output) == (0, lines(20_000, 40))
    assert relay.signal(signal.SIGTERM).wait() == 0
    for counts in json.loads(relay.output).values():
        assert counts["dropped"] / counts["received"] == pytest.approx(0.2, abs=0.05)
        assert counts["duplicated"] > 10 < counts["reordered"]


def test_a_file_of_16_mib_crosses_lossy_links_unchanged(cli, tmp_path):
    content = Random(0).randbytes(16 << 20)
    (tmp_path / "big").write_bytes(content)
    cli.relay(cli.broker().address, "--loss=5", "--seed=1")
    subscriber = cli.sub("t", "-C", "1", "-N")
    assert cli.run("pub", "t", "-f", str(tmp_path / "big")).returncode == 0
    assert subscriber.wait() == 0
    assert subscriber.output == content


def test_lines_are_kept_as_they_are_but_for_their_ends(cli):
    cli.broker()
    subscriber = cli.sub("t", "-C", "7")
    cli.run(
        "pub",
        "t",
        "-l",
        input=b"\xef\xbb\xbfbom\r\n\n\xff\xfe\0\r\n  a\rb  \n\r\n" + b"x" * 200_000 + b"\r\nlast",
    )
    subscriber.wait()
    assert subscriber.output == b"bom\n\n\xff\xfe\0\n  a\rb  \n\n" + b"x" * 200_000 + b"\nlast\n"


def test_a_line_leaves_while_the_input_is_still_open(cli):
    cli.broker()
    subscriber = cli.sub("t")
    publisher = cli.start("pub", "t", "-l", stdin=subprocess.PIPE)
    publisher.process.stdin.write(b"first\n")
    publisher.process.stdin.flush()
    wait_for(lambda: subscriber.output == b"first\n")
    assert publisher.signal(signal.SIGINT).wait() == 130


def test_json_output_and_attributes(cli):
    cli.broker()
    subscriber = cli.sub("a/+", "a/#", "--json", "-C", "3")
    cli.run("pub", "a/b", "-3.5", "--name", "p", "-a", "n=1", "-a", "ok=true", "-a", "s=1x", "-a", "z=NaN")
    cli.run("pub", "a/b", "-f", "-", "--repeat", "2", "--rate", "100", input=b"\xff")
    subscriber.wait()
    first, second, third = map(json.loads, subscriber.output.splitlines())
    assert first == {
        "topic": "a/b",
        "payload": "-3.5",
        "attributes": {"n": 1, "ok": True, "s": "1x", "z": "NaN"},
        "publisher": "p",
        "index": 1,
        "time": first["time"],
        "missed": 0,
        "id": first["id"],
        "time_uncertain": False,
        "deliveries": 1,
        "retained": False,
    }
    assert len({each["id"] for each in (first, second, third)}) == 3
    assert (second["payload_base64"], "payload" in second, third["index"]) == ("/w==", False, 2)


def test_classic_and_windowed_commands_share_a_topic(cli):
    cli.broker(listen="[::1]:0")
    assert b"does not exist" in cli.run("sub", "w", "--classic").stderr
    assert cli.run("topic", "create", "w", "--classic").returncode == 0
    subscribers = [cli.sub("w", "-v", "-C", "2", *flags) for flags in ([], ["--classic"])]
    assert cli.run("pub", "w", "rain", "--classic").returncode == cli.run("pub", "w", "wind").returncode == 0
    assert [(each.wait(), each.output) for each in subscribers] == [(0, b"w rain\nw wind\n")] * 2


def test_topics_are_created_listed_and_dropped(cli):
    cli.broker("--strict-topics")
    assert cli.run("pub", "a b", "x").returncode == 1
    assert [cli.run("topic", "create", name).returncode for name in ("a b", "a b", "c\x1b")] == [0, 0, 0]
    assert cli.run("topic", "list").stdout == b"a b\nc\\x1b\n"
    assert [cli.run("topic", "drop", "a b").returncode for _ in range(2)] == [0, 1]


def test_control_characters_never_reach_a_terminal(cli):
    cli.broker()
    ours, theirs = pty.openpty()
    subscriber = cli.sub("t", "-C", "1", stdout=theirs)
    cli.run("pub", "t", "-f", "-", input="\x1b[2J\x9bü\r".encode() + b"\xff")
    subscriber.wait()
    assert os.read(ours, 100).decode() == "\\x1b[2J\\x9bü\\r\\xff\r\n"
    os.close(ours)
    os.close(theirs)


def test_waiting_ends_in_failure_only_if_the_count_was_not_reached(cli):
    cli.broker()
    assert cli.run("sub", "t", "-W", "0.1").returncode == 0
    result = cli.run("sub", "t", "-W", "0.1", "-C", "2")
    assert (result.returncode, b"only 0 of 2" in result.stderr) == (1, True)


def test_the_lines_before_an_oversized_one_are_delivered(cli):
    cli.broker()
    subscriber = cli.sub("t", "-C", "2")
    result = cli.run("pub", "t", "-l", input=b"a\nb\n" + bytes(17 << 20))
    assert (result.returncode, result.stderr.count(b"\n"), b"line 3" in result.stderr) == (1, 1, True)
    assert (subscriber.wait(), subscriber.output) == (0, b"a\nb\n")


def test_m2_commands_resume_after_the_broker_is_killed(cli):
    address = free_address()
    broker = cli.broker(listen=address)
    subscriber = cli.sub("t", "-C", "200")
    publisher = cli.start("pub", "t", "-l", stdin=subprocess.PIPE)
    text = lines(200, 10)
    publisher.process.stdin.write(text[:1100])
    publisher.process.stdin.flush()
    wait_for(lambda: subscriber.output == text[:1100])
    broker.signal(signal.SIGKILL).wait()
    publisher.process.stdin.write(text[1100:])
    publisher.process.stdin.close()
    cli.broker(listen=address)
    assert (publisher.wait(), subscriber.wait(), subscriber.output) == (0, 3, text)
    assert "may have missed messages on 't': broker restarted" in subscriber.log


def test_m3_a_command_that_restarts_on_its_port_starts_clean(cli):
    cli.broker()
    port = free_address()
    cli.sub("old", "--bind", port).signal(signal.SIGKILL).wait()
    subscriber = cli.sub("new", "--bind", port, "-C", "1", "-v")
    cli.run("pub", "old", "stale")
    cli.run("pub", "new", "fresh")
    assert (subscriber.wait(), subscriber.output) == (0, b"new fresh\n")


def test_m4_a_one_shot_publisher_succeeds_only_if_its_message_is_delivered(cli):
    broker = cli.broker()
    subscriber = cli.sub("t")
    cli.relay(broker.address, "--loss=20", "--seed=2")
    publishers = [cli.start("pub", "t", str(number)) for number in range(8)]
    confirmed = {str(number) for number, publisher in enumerate(publishers) if publisher.wait() == 0}
    assert len(confirmed) >= 7
    wait_for(lambda: confirmed <= set(subscriber.output.decode().split()))


def test_m7_m10_a_killed_and_a_suspended_subscriber_do_not_stop_the_others(cli):
    cli.broker()
    healthy, killed, suspended = (cli.sub("t", "-C", "20000") for _ in range(3))
    killed.signal(signal.SIGKILL)
    suspended.signal(signal.SIGSTOP)
    assert cli.run("pub", "t", "-l", input=lines(20_000, 1000)).returncode == 0
    assert (healthy.wait(), healthy.output == lines(20_000, 1000)) == (0, True)
    assert (suspended.signal(signal.SIGCONT).wait(), suspended.output == lines(20_000, 1000)) == (0, True)
