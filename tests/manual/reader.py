"""Follows a page of the manual as its reader would, in a folder of its own and on free ports of loopback."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.manual.pages import BLOCK, ROOT
from tests.processes import COMMAND, PATIENCE, SHORT_LIVED_JAVA, wait_for
from tools.bench.runs import free_port

CHECKOUT = ("pcaps", "pubsub_udp", "tools", "pyproject.toml", "setup.py", "setup.cfg", "README.md", "LICENSE")
# `make` and `pip` only work out what they would do, since the tests run inside what they have made.
PROGRAMS = {
    "pubsub-udp": f'{shlex.join(COMMAND)} "$@"',
    "python": f'{sys.executable} "$@"',
    "make": f'{shutil.which("make")} --directory {ROOT} --dry-run "$@"',
    "pip": 'env PUBSUB_UDP_FORM=plain python -m pip "$@" --dry-run --no-index --no-build-isolation',
    "tcpdump": f'{shutil.which("tcpdump")} -Z root "$@"',
}
OPTIONAL_PROGRAMS = re.compile(r"^(mosquitto_\w+|openssl|tcpdump|tshark) ", re.MULTILINE)
# A command that runs until it is stopped gets a terminal of its own. It is ready once it has said this.
READY = {
    r"pubsub-udp (broker|relay) |tcpdump ": "listening on ",
    r"pubsub-udp sub (?!.* -W )": "subscribed to ",
    r"pubsub-udp serve ": "serving ",
    r"pubsub-udp trace ": "tracing ",
    r"pubsub-udp analyze --follow ": "following ",
}
NEEDS_A_BROKER = re.compile(r"pubsub-udp (pub|sub|serve|topic|bench|spool) |blocking\.connect\(")
HOSTS = {"0.0.0.0": "127.0.0.1", "hub.example.com": "localhost", "10.0.0.": "127.0.0."}
PORT = re.compile(r"(?<=[: ])(500\d\d|188\d|8883|8083|9503)\b")


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d,.]*", "0", text).split())


class Reader:
    def __init__(self, folder):
        self._folder = folder
        self._ports = defaultdict(lambda: str(free_port()))
        self._variables = []
        self._terminals = []
        self._outputs = []
        for name in CHECKOUT:
            (folder / name).symlink_to(ROOT / name)
        (programs := folder / "bin").mkdir()
        for name, line in PROGRAMS.items():
            (programs / name).write_text(f"#!/bin/sh\nexec {line}\n")
            (programs / name).chmod(0o755)
        self._environment = os.environ | SHORT_LIVED_JAVA | {"HOME": str(folder)}
        self._environment["PATH"] = f"{programs}:{os.environ['PATH']}"
        self._environment["PUBSUB_UDP_BROKER"] = self._localized("127.0.0.1:50003")

    def follow(self, text):
        for program in OPTIONAL_PROGRAMS.findall(text):
            if not shutil.which(program) or (program == "tcpdump" and os.geteuid()):
                pytest.skip(f"needs {program}")
        try:
            for section in re.split(r"^## ", text, flags=re.MULTILINE):
                self._follow_section(BLOCK.findall(section))
        finally:
            for _, process in self._terminals:
                process.kill()
                process.wait()

    def _follow_section(self, blocks):
        self._outputs = []
        code = "".join(text for language, text in blocks if language in ("sh", "python"))
        if NEEDS_A_BROKER.search(code) and "pubsub-udp broker" not in code:
            self._type("pubsub-udp broker")
        for language, text in blocks:
            if language == "sh":
                for line in text.splitlines():
                    self._type(line)
            elif language == "python":
                self._type(f"python -c {shlex.quote(text)}")
                assert self._outputs[-1].read_text(), "the example prints nothing"
            elif language == "toml":
                (self._folder / text.split()[1]).write_text(self._localized(text))
            elif language == "text":
                self._expect(text)
        self._close_terminals(has_published=re.search("pubsub-udp pub |mosquitto_pub ", code))

    def _localized(self, text):
        for there, here in HOSTS.items():
            text = text.replace(there, here)
        return PORT.sub(lambda found: self._ports[found[0]], text)

    def _type(self, line):
        if line.startswith("pubsub-udp broker") and not re.search("--listen|--config", line):
            line += " --listen 127.0.0.1:50003"
        status = int(found[1]) if (found := re.search(r"# This exits with (\d)", line)) else 0
        line = self._localized(line)
        if re.match(r"\w+=", line):
            self._variables.append(line)
            return
        ready = next((said for start, said in READY.items() if re.match(start, f"{line} ")), None)
        self._outputs.append(output := self._folder / f"{len(list(self._folder.glob('*.out')))}.out")
        script = "\n".join([*self._variables, f"exec {line}" if ready else line])
        with output.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(
                ["sh", "-ec", script], cwd=self._folder, env=self._environment, **streams
            )
        self._terminals.append(((line, output), process))
        if ready:
            wait_for(lambda: process.poll() is not None or ready in output.read_text(), f"`{line}`")
            assert ready in output.read_text(), (line, output.read_text())
        else:
            assert process.wait(PATIENCE) == status, (line, output.read_text())
            self._terminals.pop()

    def _expect(self, shown):
        def printed():
            return without_numbers(" ".join(each.read_text(errors="replace") for each in self._outputs))

        pattern = ".*".join(re.escape(without_numbers(part)) for part in shown.split("..."))
        wait_for(lambda: not self._terminals or re.search(pattern, printed()), f"the output {shown}")
        assert re.search(pattern, printed()), (shown, printed())

    def _close_terminals(self, has_published):
        """A subscriber must first have got its messages. The last that was started ends first."""
        while self._terminals:
            (line, output), process = self._terminals[-1]
            if line.startswith("pubsub-udp sub") and " -C " not in line and has_published:
                wait_for(
                    lambda output=output: output.read_bytes().count(b"\n") > 1, f"a message for `{line}`"
                )
            if " -C " not in line:
                process.terminate()
            assert process.wait(PATIENCE) == 0, (line, output.read_text())
            self._terminals.pop()
