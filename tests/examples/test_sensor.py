import json
import subprocess
import sys
from pathlib import Path

from tests.processes import PATIENCE, free_address

SENSOR = Path(__file__).parents[2] / "examples" / "sensor.py"


def test_the_sensor_delivers_the_readings_of_a_run_without_a_broker_in_its_next_run(cli, tmp_path):
    def run(address, count):
        arguments = [tmp_path / "spool", "--broker", address, "--interval", "0", "--count", str(count)]
        result = subprocess.run([sys.executable, SENSOR, *arguments], capture_output=True, timeout=PATIENCE)
        assert result.returncode == 0, result.stderr
        return result.stderr

    assert b" 0 message(s) wait" not in run(free_address(), 3)
    broker = cli.broker()
    sub = cli.sub("sensors/probe-7/temp", "-C", "5", "--json")
    assert b" 0 message(s) wait" in run(broker.address, 2)
    assert sub.wait() == 0
    assert [json.loads(line)["index"] for line in sub.output.splitlines()] == [1, 2, 3, 1, 2]
