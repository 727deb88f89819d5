import subprocess
import sys

from tests.processes import PATIENCE

LIBRARIES = ["cryptography", "rich", "prompt_toolkit", "prometheus_client", "numpy", "pyspark", "sqlite3"]
PARTS = ["broker", "node", "cluster.tree", "store", "sim", "analysis", "blocking"]
PARTS += ["client.classic", "runtime.key_files"]
LAYOUTS = ["peering", "copies", "describe"]


def after_pub(cli, expression):
    """The words that the expression gives at the exit of a real `pub`."""
    cli.broker()
    code = (
        f"import atexit, gc, sys; atexit.register(lambda: print(*{expression}));"
        "from pubsub_udp.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, "pub", "t", "x"]
    result = subprocess.run(command, capture_output=True, timeout=PATIENCE, env=cli.environment, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_pub_imports_nothing_heavy_that_it_does_not_use(cli):
    imported = set(after_pub(cli, "sys.modules"))
    ours = [f"pubsub_udp.{name}" for name in PARTS] + [f"pubsub_udp.wire.{name}" for name in LAYOUTS]
    assert "pubsub_udp.client.windowed" in imported
    assert not imported & {*LIBRARIES, *ours}


def test_the_collector_skips_the_modules_but_runs_for_the_rest(cli):
    assert after_pub(cli, "[gc.isenabled(), gc.get_freeze_count() > len(gc.get_objects())]") == ["True"] * 2
