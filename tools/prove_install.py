"""Run the demo from a wheel and from a git URL, each installed with and without a C compiler.

It installs the last commit into fresh virtual environments, and needs the package index.
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from pubsub_udp import compiled
from tools.broker_processes import require

# An older pip refuses a requirement whose URL has no host.
URL = "git+" + Path(__file__).parents[1].as_uri().replace("file://", "file://localhost", 1)


def run(folder: Path, environment: dict[str, str], *command: str | Path) -> str:
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    require(result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def try_installation(folder: Path, is_wheel: bool, has_compiler: bool) -> None:
    environment = {name: value for name, value in os.environ.items() if name != compiled.FORM_VARIABLE}
    environment |= {} if has_compiler else {"CC": str(folder / "no-such-compiler")}
    run(folder, environment, sys.executable, "-m", "venv", "venv")
    pip, program = folder / "venv" / "bin" / "pip", folder / "venv" / "bin" / "pubsub-udp"
    requirement = f"pubsub-udp[analysis] @ {URL}"
    if is_wheel:
        run(folder, environment, pip, "wheel", "--no-deps", URL)
        requirement = f"{next(folder.glob('*.whl'))}[analysis]"
    run(folder, environment, pip, "install", "--no-compile", requirement)
    form = run(folder, environment, program, "--version").splitlines()[1]
    require((form == f"core: {compiled.COMPILED}") == has_compiler, f"it says {form!r}")
    require("Queue" in run(folder, environment, program, "demo"), "the demo gave no verdict on its queue")
    run(folder, environment, program, "demo", "--topology", "six-brokers", "--no-pause")
    source = "a wheel" if is_wheel else "a git URL"
    click.echo(f"from {source}, {'with' if has_compiler else 'without'} a compiler, the demos ran; {form}")


@click.command(help=__doc__)
def main() -> None:
    for is_wheel, has_compiler in product([True, False], repeat=2):
        with TemporaryDirectory() as folder:
            try_installation(Path(folder), is_wheel, has_compiler)


if __name__ == "__main__":
    main()
