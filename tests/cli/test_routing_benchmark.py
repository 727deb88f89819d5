import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import PATIENCE

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_benchmark_counts_what_routing_and_covering_save():
    command = [sys.executable, "-m", "tools.benchmark_routing", "--brokers", "8", "--workload", "feeds"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=PATIENCE).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[2:-1]] for line in lines)
    table = {
        row[0]: {column: int(cell.replace(",", "")) for column, cell in zip(header[1:], row[1:], strict=True)}
        for row in rows
    }
    assert table["advertise"]["publications"] == table["flood"]["publications"]
    assert 0 < table["flood"]["publications"] < table["broadcast"]["publications"] == 7000
    assert 0 < table["flood"]["rows"] < table["flood, no covering"]["rows"]
    assert table["rendezvous"]["rows"] == table["rendezvous"]["most at one broker"]
