"""The Makefile's step that installs Java, on a PATH where the system's programs are stand-ins."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "tools/system_packages.sh"
JAVA = "echo 'openjdk version \"{}\" 2025-04-15' >&2"


@pytest.fixture
def machine(tmp_path):
    def add(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(java, user):
        add("java", JAVA.format(java))
        add("id", f"echo {user}")
        add("new-java", JAVA.format("17.0.15"))
        add("apt-get", f'case "$*" in *openjdk-17*) cp {tmp_path}/new-java {tmp_path}/java;; esac')
        for name in ("sh", "sed", "cp", "env"):
            (tmp_path / name).symlink_to(shutil.which(name))
        command = [tmp_path / "sh", SCRIPT, "java"]
        return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("java", "user", "status", "words"),
    [
        ("21.0.1", 1000, 0, ""),
        ("1.8.0_402", 0, 0, "Installing Java 17 or newer"),
        ("11.0.2", 1000, 1, "make again:\n  sudo apt-get update && sudo "),
    ],
)
def test_java_is_accepted_or_installed_or_the_line_to_run_is_given(machine, java, user, status, words):
    result = machine(java, user)
    assert (result.returncode, words in result.stderr, bool(result.stderr)) == (status, True, bool(words))
