import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from pubsub_udp import blocking
from tests.processes import PATIENCE, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "writer.py"


def test_a_pool_of_writers_loses_nothing_to_a_kill_and_sets_a_bad_reading_aside(cli, tmp_path):
    def values():
        with closing(sqlite3.connect(database, timeout=PATIENCE)) as connection:
            return sorted(value for (value,) in connection.execute("SELECT value FROM readings"))

    broker, database = cli.broker("--store", tmp_path / "data"), tmp_path / "readings.db"
    cli.command = [sys.executable, EXAMPLE]
    writers = [cli.start(database) for _ in range(2)]
    wait_for(lambda: all(each.output for each in writers))
    with blocking.connect(broker.address) as client:
        failed = client.subscribe("failed/readings")
        for number in range(600):
            client.publish("sensors/a", str(number))
            if number == 300:
                writers[0].process.kill()
        client.publish("sensors/b", "broken")
        assert failed.receive(PATIENCE).attributes["dead_letter_topic"] == "sensors/b"
    wait_for(lambda: len(values()) >= 600)
    assert values() == list(range(600))
    assert writers[1].signal(signal.SIGTERM).wait() == 0
