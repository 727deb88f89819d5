import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pubsub_udp.wireshark import install
from pubsub_udp.wireshark.generate import dissector
from tests.ecosystem.dissecting import needs_tshark, tshark_environment
from tests.processes import PATIENCE

ROOT = Path(__file__).parents[2]


def test_it_prints_the_dissector(cli):
    result = cli.run("dissector")
    assert (result.returncode, result.stdout.decode(), result.stderr) == (0, dissector(), b"")


@needs_tshark
def test_tshark_loads_the_installed_dissector_which_replaces_an_earlier_one(cli, tmp_path):
    def tshark(*arguments):
        return subprocess.check_output(["tshark", *arguments], text=True, env=tshark_environment(tmp_path))

    cli.environment["HOME"] = str(tmp_path)
    folders = dict(line.split(":", 1) for line in tshark("-G", "folders").splitlines())
    plugin = Path(folders["Personal Lua Plugins"].strip(), "pubsub_udp.lua")
    assert cli.run("dissector", "--install").returncode == 0
    plugin.write_text("error('an earlier release')")
    result = cli.run("dissector", "--install")
    assert (result.returncode, result.stdout) == (0, b"")
    assert str(plugin) in result.stderr.decode()
    assert "(resent)" in tshark("-r", ROOT / "pcaps" / "lossy.pcap", "-Y", "pubsub.expert.resend")


def test_a_folder_that_cannot_be_made_is_named_with_a_way_out(cli, tmp_path):
    cli.environment["HOME"] = str(tmp_path)
    (tmp_path / ".local").touch()
    result = cli.run("dissector", "--install")
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == 1
    assert f"cannot install the dissector as {tmp_path}/.local/" in line and "tshark -G folders" in line


@pytest.mark.parametrize(
    ("platform", "variables", "folder"),
    [
        ("darwin", {"WIRESHARK_CONFIG_DIR": "/own"}, "/home/.local/lib/wireshark/plugins"),
        ("win32", {"APPDATA": "/roaming"}, "/roaming/Wireshark/plugins"),
        ("win32", {"APPDATA": "/roaming", "WIRESHARK_CONFIG_DIR": "/own"}, "/own/plugins"),
        ("win32", {}, "/home/AppData/Roaming/Wireshark/plugins"),
    ],
)
def test_other_systems_have_wiresharks_folder(monkeypatch, platform, variables, folder):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        for name, value in ({"HOME": "/home", "APPDATA": "", "WIRESHARK_CONFIG_DIR": ""} | variables).items():
            patch.setenv(name, value)
        found = install.plugin_folder()
    assert found == Path(folder)


def test_the_files_of_a_wheel_print_it_without_the_analysis(tmp_path):
    """`build_py` picks a wheel's files, and needs no package index as `pip wheel` does."""
    pytest.importorskip("setuptools")
    source, built = tmp_path / "source", tmp_path / "built"
    shutil.copytree(ROOT / "pubsub_udp", source / "pubsub_udp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-c", "import setuptools; setuptools.setup()", "-q", "build_py", "-d", built]
    subprocess.run(build, cwd=source, check=True, timeout=PATIENCE)
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['numpy', 'pyarrow', 'pyspark', 'jinja2', 'scapy']));"
        f"from pubsub_udp.cli import main; assert main.__file__.startswith({str(built)!r}); main.main()"
    )
    command = [sys.executable, "-c", code, "dissector"]
    assert subprocess.check_output(command, cwd=built, text=True, timeout=PATIENCE) == dissector()
