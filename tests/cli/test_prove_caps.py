import subprocess
import sys
from pathlib import Path

import pytest

from pubsub_udp.broker.limits import LIMITS
from tests.processes import PATIENCE
from tools.caps.trials import TRIALS


def prove(*arguments):
    command = [sys.executable, "-m", "tools.prove_caps", *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, cwd=Path(__file__).parents[2]
    )


def test_every_counted_limit_has_a_trial():
    assert set(TRIALS) == set(LIMITS)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_small_limits_hold():
    result = prove("max_clients", "max_commands", "--value=20")
    assert result.returncode == 0 and "{'max_commands': 500}" in result.stdout, result.stdout
