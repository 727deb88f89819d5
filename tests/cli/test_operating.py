import json
import signal
import subprocess
import sys

import pytest

from tests.processes import COMMAND, wait_for


def test_json_messages_filters_and_history(cli):
    cli.broker("--history", "10")
    quotes = (
        b'{"s": "AAPL", "p": 90}\r\n\n{"s": "AAPL", "p": 120, "more": [1]}\n{"s": "IBM", "p": 130}\n[1]\n'
    )
    result = cli.run("pub", "stock", "-l", "--json", input=quotes)
    assert (result.returncode, b"line 5: --json needs an object" in result.stderr) == (1, True)
    result = cli.run("sub", "#", "--where", "[s,=,AAPL][p,>,100]", "--history", "5", "--json", "-W", "0.5")
    assert [json.loads(line)["attributes"] for line in result.stdout.splitlines()] == [
        {"s": "AAPL", "p": 120}
    ]
    result = cli.run("sub", "#", "--where", "p >> 1")
    assert (result.returncode, b"column 4" in result.stderr) == (2, True)


def test_lines_that_powershell_saved_read_like_any_others(cli):
    cli.broker()
    subscriber = cli.sub("t", "-C", "2")
    cli.run("pub", "t", "-l", input="für\r\nzwei\r\n".encode("utf-16"))
    assert (subscriber.wait(), subscriber.output.decode()) == (0, "für\nzwei\n")


def test_advertising_strength_and_recipients(cli):
    cli.broker()
    subscribers = [cli.sub("t", "--name", name, "-C", "2") for name in "ab"]
    strong = cli.start("pub", "t", "-l", "--strength", "9", stdin=subprocess.PIPE)
    wait_for(lambda: b'"strength": 9' in cli.run("status", "--json").stdout)
    assert cli.run("pub", "t", "suppressed", "--strength", "1").returncode == 0
    assert cli.run("pub", "t", "outside", "--advertise", "p > 1", "-a", "p=0").returncode == 1
    assert cli.run("pub", "t", "to nobody", "--to", "c").returncode == 1
    for name in "ab":
        assert cli.run("pub", "t", f"to {name}", "--to", name, "--ttl", "100").returncode == 0
    strong.process.stdin.close()
    assert strong.wait() == cli.run("pub", "t", "heir", "--strength", "1").returncode == 0
    assert [(each.wait(), each.output) for each in subscribers] == [
        (0, b"to a\nheir\n"),
        (0, b"to b\nheir\n"),
    ]


def test_a_killed_client_leaves_its_will(cli):
    cli.broker()
    watcher = cli.sub("wills", "-C", "1")
    cli.sub("t", "--keepalive", "0.2", "--will-topic", "wills", "--will-payload", "dead").signal(
        signal.SIGKILL
    )
    assert (watcher.wait(), watcher.output) == (0, b"dead\n")


def serve(cli, name, code):
    server = cli.start("serve", name, "--", sys.executable, "-c", f"import os, sys, time; {code}")
    server.said("serving ")
    return server


def test_a_served_program_gets_the_body_as_data(cli, tmp_path):
    cli.broker()
    result = cli.run("request", "echo")
    assert (result.returncode, b"nobody serves 'echo'" in result.stderr) == (1, True)
    server = serve(cli, "echo", "sys.stdout.buffer.write(sys.stdin.buffer.read())")
    hostile = f"$(touch {tmp_path}/ran); `touch {tmp_path}/ran`"
    assert cli.run("request", "echo", hostile).stdout == hostile.encode()
    assert cli.run("request", "echo", "-f", "-", input=b"\xff" * 300_000).stdout == b"\xff" * 300_000
    assert not (tmp_path / "ran").exists()
    assert server.signal(signal.SIGTERM).wait() == 0


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("sys.exit('disk on fire')", b"exited with status 1: disk on fire"),
        ("os.kill(os.getpid(), 9)", b"killed by signal 9"),
        ("sys.stdout.write('x' * 20_000_000)", b"16 MiB"),
        ("os.kill(os.getppid(), 9)", b"may have run it"),
    ],
)
def test_a_failure_or_death_comes_back_as_one_line(cli, code, complaint):
    cli.broker()
    serve(cli, "job", code)
    result = cli.run("request", "job")
    assert (result.returncode, result.stderr.count(b"\n"), complaint in result.stderr) == (1, 1, True)


def test_status_shows_names_as_text_and_evict_stops_a_client(cli):
    cli.broker("--name", "b1")
    subscriber = cli.sub("[bold]a\x1b", "--name", "s1", "--where", "p > 1")
    publisher = cli.start("pub", "t", "-l", "--name", "p1", stdin=subprocess.PIPE)
    wait_for(lambda: len(json.loads(cli.run("status", "--json").stdout)["clients"]) == 2)
    table = cli.run("status").stdout.decode()
    assert table.startswith("b1: 2 clients")
    assert "[bold]a\\x1b" in table and "p > 1" in table and "\x1b" not in table
    assert [cli.run("evict", name).returncode for name in ("s1", "p1", "s1")] == [0, 0, 1]
    for each in (subscriber, publisher):
        assert (each.wait(), "was evicted" in each.log) == (1, True)
    assert json.loads(cli.run("status", "--json").stdout)["subscriptions"] == []


def test_watching_shows_changes_until_it_is_stopped(cli):
    cli.broker()
    watchers = [cli.start("status", "--watch", "--interval", "0.05", *flags) for flags in ([], ["--json"])]
    cli.run("pub", "fresh", "x")
    wait_for(lambda: b"msg/s" in watchers[0].output and b'"fresh"' in watchers[1].output)
    assert [each.signal(signal.SIGINT).wait() for each in watchers] == [130, 130]


def test_the_broker_narrates_requests_and_acks(cli, tmp_path):
    (tmp_path / "b.toml").write_text("verbose = true")
    broker = cli.broker("--config", str(tmp_path / "b.toml"))
    subscriber = cli.sub("w", "--name", "s", "-C", "2")
    cli.run("pub", "w", "rain", "--name", "p")
    cli.run("pub", "w", "wind", "--classic")
    subscriber.wait()
    for words in (
        "SUBSCRIPTION seq 0 request 1: 'w'",
        "-> s #1 ACK up to #",
        "message 1 of 'p'",
        "'Publication successful.'",
    ):
        broker.said(words)


def test_the_shell_completes_verbs_flags_and_topics(cli):
    cli.broker()
    cli.run("topic", "create", "weather")
    assert b"_PUBSUB_UDP_COMPLETE" in cli.run("completion", "bash").stdout

    def complete(line):
        asked = {
            "_PUBSUB_UDP_COMPLETE": "bash_complete",
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
        }
        return subprocess.check_output(COMMAND, env=cli.environment | asked, text=True).split()

    assert complete("pubsub-udp ev") == ["plain,evict"]
    assert complete("pubsub-udp sub --wh") == ["plain,--where"]
    assert wait_for(lambda: [name for name in complete("pubsub-udp sub we") if name]) == ["plain,weather"]


def test_a_time_limit_never_cuts_a_message_short(cli):
    cli.broker("--history", "1")
    cli.run("pub", "t", "-f", "-", input=bytes(1_000_000))
    subscriber = cli.sub("t", "--history", "1", "-W", "1", stdout=subprocess.PIPE)
    with pytest.raises(subprocess.TimeoutExpired):
        subscriber.process.wait(1.5)
    assert (len(subscriber.process.stdout.read()), subscriber.wait()) == (1_000_001, 0)
