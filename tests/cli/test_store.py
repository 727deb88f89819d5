"""A storing broker and durable subscriptions, as real processes."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.cli.test_networks import words
from tests.cli.test_ring import metrics_of
from tests.processes import wait_for


def numbers(first, last):
    return b"".join(b"%d\n" % number for number in range(first, last + 1))


def durables(cli):
    return [json.loads(line) for line in cli.run("durable", "list", "--json").stdout.splitlines()]


def publish(cli, first, last):
    assert cli.run("pub", "orders/new", "-l", input=numbers(first, last)).returncode == 0


def read(cli, count):
    result = cli.run("sub", "orders/#", "--durable", "archive", "-C", str(count))
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
def broker(cli, store):
    """It has the durable subscription `archive`, whose client is away."""
    running = cli.broker("--store", store, "--metrics", "127.0.0.1:0")
    assert cli.run("sub", "orders/#", "--durable", "archive", "-W", "0").returncode == 0
    return running


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda ending: ending.name)
def test_m13_a_durable_subscriber_gets_all_that_was_confirmed_around_a_restart(cli, broker, store, ending):
    publish(cli, 1, 500)
    broker.signal(ending).wait()
    cli.broker("--store", store)
    publish(cli, 501, 600)
    assert read(cli, 600) == numbers(1, 600)


def test_runs_that_end_at_a_count_share_the_messages_exactly(cli, broker):
    publish(cli, 1, 1000)
    assert [read(cli, count) for count in (1, 299, 700)] == [
        numbers(1, 1),
        numbers(2, 300),
        numbers(301, 1000),
    ]
    assert durables(cli)[0]["unread"] == 0


def test_after_sigterm_the_next_run_repeats_nothing(cli, broker):
    reader = cli.sub("orders/#", "--durable", "archive")
    publish(cli, 1, 300)
    wait_for(lambda: reader.output == numbers(1, 300))
    assert reader.signal(signal.SIGTERM).wait() == 0
    publish(cli, 301, 310)
    assert read(cli, 10) == numbers(301, 310)


def test_sigterm_at_a_full_pipe_loses_nothing_that_was_not_written(cli, broker):
    publish(cli, 1, 50_000)
    reader = cli.sub("orders/#", "--durable", "archive", stdout=subprocess.PIPE)
    written = reader.process.stdout.readline()
    reader.signal(signal.SIGTERM).wait()
    written += reader.process.stdout.read()
    whole = written.count(b"\n")
    assert written.startswith(numbers(1, whole))
    unread = durables(cli)[0]["unread"]
    assert 0 < 50_000 - whole <= unread
    assert read(cli, unread) == numbers(50_001 - unread, 50_000)


def test_what_a_closed_pipe_did_not_take_comes_in_the_next_run(cli, broker):
    publish(cli, 1, 100)
    read_end, write_end = os.pipe()
    os.close(read_end)
    reader = cli.start("sub", "orders/#", "--durable", "archive", stdout=write_end)
    os.close(write_end)
    assert reader.wait() == 0
    assert read(cli, 100) == numbers(1, 100)


def test_durable_subscriptions_are_listed_and_deleted_only_when_idle(cli, broker):
    publish(cli, 1, 7)
    reader = cli.sub("news", "--durable", "live", "--name", "screen", "--where", "p > 1")
    archive, live = (line.split("\t") for line in cli.run("durable", "list").stdout.decode().splitlines())
    assert archive[:3] == ["archive", "orders/#", "7 unread"]
    assert live == ["live", "news where p > 1", "0 unread", "in use by screen"]
    refused = cli.run("durable", "delete", "live")
    assert refused.returncode == 1 and b"is using it" in refused.stderr
    assert reader.signal(signal.SIGTERM).wait() == 0
    assert cli.run("durable", "delete", "live").returncode == 0
    assert [row["name"] for row in durables(cli)] == ["archive"]
    again = cli.run("durable", "delete", "live")
    assert again.returncode == 1 and b"no durable subscription 'live'" in again.stderr


def test_status_and_metrics_show_the_store_and_its_durable_subscriptions(cli, broker):
    publish(cli, 1, 7)
    shown = words(cli.run("status").stdout)
    assert any(line.startswith("archive orders/# 7 ") for line in shown)
    metrics = metrics_of(broker)
    assert f"kept: {metrics['store_bytes']:,.0f} bytes of messages" in shown
    assert (metrics["durable_unread", "archive"], metrics["store_writable"]) == (7, 1)


def test_a_broker_without_a_store_says_how_to_get_durable_subscriptions(cli):
    cli.broker()
    for result in (cli.run("sub", "news", "--durable", "reader"), cli.run("durable", "list")):
        assert result.returncode == 1 and b"--store DIR" in result.stderr


def test_a_second_broker_on_the_folder_is_refused_and_the_first_goes_on(cli, broker, store):
    second = cli.run("broker", "--listen", "127.0.0.1:0", "--store", store)
    assert second.returncode == 1 and b"another broker is using the store" in second.stderr
    publish(cli, 1, 3)
    assert read(cli, 3) == numbers(1, 3)


def test_a_store_of_a_later_release_is_refused_untouched(cli, broker, store, tmp_path):
    assert broker.signal(signal.SIGTERM).wait() == 0
    file = tmp_path / "store" / "store.db"
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 99")
    before = file.read_bytes()
    result = cli.run("broker", "--listen", "127.0.0.1:0", "--store", store)
    assert result.returncode == 1 and b"has version 99" in result.stderr
    assert file.read_bytes() == before
