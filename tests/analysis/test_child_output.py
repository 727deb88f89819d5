import subprocess
import sys

PROGRAM = """
import subprocess, sys, tempfile
from pubsub_udp.analysis.child_output import children_write_to

print("before")
with tempfile.TemporaryFile() as log:
    with children_write_to(log):
        subprocess.run(["sh", "-c", "echo out; echo error >&2"])
        print("during")
        print("complaint", file=sys.stderr)
    log.seek(0)
    print(log.read())
"""


def test_a_child_writes_to_the_log_while_python_still_prints():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("before\nduring\nb'out\\nerror\\n'\n", "complaint\n")
