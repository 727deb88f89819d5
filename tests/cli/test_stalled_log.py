"""A server goes on when nobody reads its standard error."""

import json
import os
import re
import signal
import subprocess
from contextlib import closing, suppress

import pytest

from pubsub_udp import blocking
from pubsub_udp.cli import queued_stderr
from pubsub_udp.cli.queued_stderr import QueuedWriter
from tests.processes import COMMAND, PATIENCE, free_address, wait_for


@pytest.fixture
def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer


@pytest.fixture
def start():
    processes = []

    def start(*words, **streams):
        processes.append(subprocess.Popen([*COMMAND, *words], **streams))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("is_blocking", [True, False])
def test_each_line_is_written_in_order_or_counted_once_the_reader_is_back(
    full_pipe, monkeypatch, is_blocking
):
    monkeypatch.setattr(queued_stderr, "MAX_WAITING", 100)
    reader, writer = full_pipe
    os.set_blocking(writer.fileno(), is_blocking)
    with closing(QueuedWriter(writer.fileno(), "ascii")) as log:
        for number in range(1000):
            log.write(f"{number}\n")
        written, told = [], 0
        while len(written) + told < 1000:
            line = reader.readline()
            if notice := re.match(rb"dropped (\d+) log line", line):
                told += int(notice[1])
            elif line.strip():
                written.append(int(line))
    assert written == sorted(set(written))
    assert told == log.dropped > 0


@pytest.mark.parametrize("flags", [[], ["-v"]])
def test_a_broker_whose_log_is_stalled_serves_and_ends_on_sigterm(full_pipe, start, flags):
    address = free_address()
    broker = start("broker", "--listen", address, *flags, stderr=full_pipe[1])
    with blocking.connect(address, timeout=PATIENCE) as client, client.subscribe("t") as subscription:
        broker.send_signal(signal.SIGHUP)  # which it answers with a line
        client.publish("t", "x")
        assert subscription.receive(PATIENCE).payload == b"x"
    broker.terminate()
    assert broker.wait(PATIENCE) == 0


def test_the_status_counts_the_lines_that_a_vanished_reader_missed(cli, full_pipe, start):
    address = free_address()
    full_pipe[0].close()
    start("broker", "--listen", address, "-v", stderr=full_pipe[1])

    def dropped():
        status = cli.run("status", "--json", "-b", address, "--timeout", str(PATIENCE))
        return json.loads(status.stdout)["dropped"]["log_lines"]

    assert wait_for(dropped) > 0


def test_a_relay_and_a_command_server_with_stalled_logs_go_on(cli, full_pipe, start):
    broker, via = cli.broker(), free_address()
    relay = start("relay", via, broker.address, stderr=full_pipe[1])
    server = start("serve", "echo", "-b", via, "--timeout", str(PATIENCE), "--", "cat", stderr=full_pipe[1])
    wait_for(lambda: cli.run("request", "echo", "x").stdout == b"x")
    for process in (server, relay):
        process.terminate()
        assert process.wait(PATIENCE) == 0
