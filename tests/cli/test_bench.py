import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from pubsub_udp import blocking
from tests.keys import MASTER, key
from tests.processes import free_address, wait_for
from tests.runtime.test_key_files import saved

UNHURRIED = ("bench", "-n", "100000", "--rate", "100")


def topics(broker):
    with blocking.connect(broker.address) as client:
        return client.topics()


def workers(bench):
    bench.said("sending ")
    if not Path("/proc/self/stat").exists():
        pytest.skip("needs /proc")
    found = [pid for pid, fields in processes().items() if int(fields[1]) == bench.process.pid]
    found.sort(key=lambda pid: (int(processes()[pid][19]), pid))  # by start, so the subscriber is last
    assert len(found) == 2
    return found


def processes():
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            found[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    return found


def alive(pids):
    return [pid for pid, fields in processes().items() if pid in pids and fields[0] != "Z"]


def complaint(result, status=1):
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (status, b""), line
    return line


def test_every_subscriber_gets_every_message_and_no_topic_is_left(cli):
    broker = cli.broker("--strict-topics")
    flags = "-n 1001 -s 2000 --publishers 2 --subscribers 2 --topics 3 --name load --json"
    result = cli.run("bench", *flags.split())
    report = json.loads(result.stdout)
    assert result.returncode == 0
    assert (report["confirmed"]["messages"], report["delivered"]["messages"]) == (1001, 2002)
    assert (report["missed"], report["disordered"], report["damaged"]) == (0, 0, 0)
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["max"]
    assert topics(broker) == []


def test_without_subscribers_only_confirmations_are_reported(cli):
    cli.broker()
    result = cli.run("bench", "-n", "50", "--subscribers", "0")
    (line,) = result.stdout.decode().splitlines()
    assert (result.returncode, line.split()[0]) == (0, "confirmed")


def test_the_classic_dialect_can_be_loaded(cli):
    cli.broker()
    result = cli.run("bench", "--classic", "-n", "6", "--topics", "2")
    assert result.returncode == 0
    assert b"in order, once and intact" in result.stdout
    assert b"left 2 topic(s)" in result.stderr


def test_a_limited_key_works_under_its_prefix_only(cli, tmp_path):
    tester = key("tester", publish=("lab/#", "mute/#"), subscribe=("lab/#",))
    cli.broker("--key-file", saved(tmp_path / "ring.key", MASTER, tester))
    bench = ("bench", "-n", "10", "--key-file", saved(tmp_path / "tester.key", tester))
    assert "may not create 'bench/" in complaint(cli.run(*bench))
    assert "may not subscribe to 'mute/" in complaint(cli.run(*bench, "--prefix", "mute"))
    result = cli.run(*bench, "--prefix", "lab")
    assert result.returncode == 0
    assert b"left 1 topic(s) under lab/" in result.stderr


def test_no_broker_is_one_line(cli):
    assert "cannot reach a broker" in complaint(cli.run("bench", "-b", free_address(), "--timeout", "0.2"))


@pytest.mark.parametrize("flags", ["-s 15", "--prefix a/#", "--bind 127.0.0.1:9", "--classic -s 1395"])
def test_bad_flags_are_wrong_usage(cli, flags):
    complaint(cli.run("bench", "-b", free_address(), *flags.split()), 2)


def test_missed_messages_give_status_3(cli, tmp_path):
    (tmp_path / "small.toml").write_text("queue-bytes = 1_000_000")
    broker = cli.broker("--config", tmp_path / "small.toml")
    flags = "-n 300 -s 100000 --rate 150 --overflow drop --json"
    with blocking.connect(broker.address) as client:
        bench = cli.start("bench", *flags.split())
        subscriber = workers(bench)[-1]
        os.kill(subscriber, signal.SIGSTOP)
        try:
            wait_for(lambda: any(each["missed"] for each in client.status()["clients"]), "an overflow")
        finally:
            os.kill(subscriber, signal.SIGCONT)
    assert bench.wait() == 3
    report = json.loads(bench.output)
    assert 0 < report["missed"] < 300
    assert report["gap_reasons"] == ["overflow"]


def test_a_foreign_message_fails_the_check(cli):
    broker = cli.broker()
    with blocking.connect(broker.address) as stranger:
        bench = cli.start("bench", "-n", "100", "--rate", "50")
        stranger.publish(bench.said(" under ") + "1", b"hello")
    assert bench.wait() == 1
    assert "1 message had the wrong content" in bench.log


def test_ctrl_c_ends_the_processes_and_drops_the_topics(cli):
    broker = cli.broker()
    bench = cli.start(*UNHURRIED)
    pids = workers(bench)
    assert len(topics(broker)) == 1
    assert bench.signal(signal.SIGINT).wait() == 130
    assert (alive(pids), topics(broker), len(bench.log.splitlines())) == ([], [], 1)


def test_the_processes_do_not_outlive_a_killed_bench(cli):
    cli.broker()
    bench = cli.start(*UNHURRIED)
    pids = workers(bench)
    bench.signal(signal.SIGKILL)
    wait_for(lambda: not alive(pids), "the workers to end")
    assert bench.wait() == -signal.SIGKILL


def test_a_process_that_dies_fails_the_run(cli):
    cli.broker()
    bench = cli.start(*UNHURRIED)
    pids = workers(bench)
    os.kill(pids[-1], signal.SIGKILL)
    assert (bench.wait(), alive(pids)) == (1, [])
    assert "was killed by signal 9" in bench.log


def test_a_broker_that_dies_fails_the_run(cli):
    broker = cli.broker()
    bench = cli.start(*UNHURRIED, "--timeout", "2")
    bench.said("sending ")
    broker.signal(signal.SIGKILL)
    assert bench.wait() == 1
    assert "cannot reach a broker" in bench.log.splitlines()[-1]
