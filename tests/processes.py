"""Runs the command line as real processes. The time limits only keep a broken test from hanging."""

import os
import socket
import subprocess
import sys
import time

from tests.fork_server import Forked, can_fork

PATIENCE = 120
LONGEST_PAUSE = 0.25
# `make minimum` names another Python, which has the oldest versions of the dependencies.
COMMAND = [os.environ.get("TESTED_PYTHON", sys.executable), "-m", "pubsub_udp"]
# This is the environment of a Java that runs for one test. It does not verify Spark's classes, and without a
# cache it writes no archive of them, which takes as long as the test. The `spark` fixture uses the archive.
SHORT_LIVED_JAVA = {
    "JAVA_TOOL_OPTIONS": "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
    "XDG_CACHE_HOME": os.devnull,
}


def wait_for(condition, what="the condition"):
    """A condition that is costly, such as one that runs a verb, is tried less often."""
    deadline = time.monotonic() + PATIENCE
    while True:
        start = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(min(0.01 + 2 * (time.monotonic() - start), LONGEST_PAUSE))


def free_address():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Running:
    def __init__(self, process, output_path, log_path):
        self.process = process
        self.address = None
        self._output_path = output_path
        self._log_path = log_path

    @property
    def output(self):
        return self._output_path.read_bytes()

    @property
    def log(self):
        return self._log_path.read_text()

    def said(self, text):
        """Waits for a line of standard error that holds the text, and returns what follows it."""

        def find():
            ended = self.process.poll() is not None
            lines = [
                line for line in self.log.splitlines(keepends=True) if text in line and line.endswith("\n")
            ]
            assert lines or not ended, f"it ended without saying {text!r}:\n{self.log}"
            return lines

        return wait_for(find, repr(text))[0].partition(text)[2].strip()

    def wait(self):
        status = self.process.wait(PATIENCE)
        assert "Traceback" not in self.log, self.log
        return status

    def signal(self, number):
        self.process.send_signal(number)
        return self


class Commands:
    """Starts forks of a preloaded process, unless `is_fresh` is set or `command` is another program."""

    command = COMMAND
    is_fresh = False

    def __init__(self, stack, folder):
        self.environment = {key: value for key, value in os.environ.items() if key != "PUBSUB_UDP_BROKER"}
        self._stack = stack
        self._folder = folder
        self._started = 0

    def start(self, *arguments, stdin=subprocess.DEVNULL, stdout=None):
        self._started += 1
        output_path, log_path = (self._folder / f"{self._started}.{end}" for end in ("out", "log"))
        with output_path.open("wb") as output, log_path.open("wb") as log:
            process = self._launch(arguments, stdin=stdin, stdout=stdout or output, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return Running(process, output_path, log_path)

    def run(self, *arguments, input=b""):
        pipe = subprocess.PIPE
        with self._launch(arguments, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            try:
                output, log = process.communicate(input, PATIENCE)
            finally:
                process.kill()
        result = subprocess.CompletedProcess(process.args, process.returncode, output, log)
        assert b"Traceback" not in result.stderr, result.stderr.decode()
        return result

    def broker(self, *arguments, listen="127.0.0.1:0"):
        """Later commands call this broker, unless they are given another."""
        return self._serve("broker", "--listen", listen, *arguments)

    def relay(self, target, *arguments):
        """Later commands go through this relay."""
        return self._serve("relay", "127.0.0.1:0", target, *arguments)

    def sub(self, *arguments, **streams):
        running = self.start("sub", *arguments, **streams)
        running.said("subscribed to ")
        return running

    def _launch(self, arguments, **streams):
        if self.is_fresh or not can_fork(self.command):
            return subprocess.Popen([*self.command, *arguments], env=self.environment, **streams)
        return Forked(self.command, arguments, self.environment, **streams)

    def _serve(self, *arguments):
        running = self.start(*arguments)
        running.address = self.environment["PUBSUB_UDP_BROKER"] = running.said("listening on ")
        return running
