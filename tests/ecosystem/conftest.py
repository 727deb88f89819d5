import json
import subprocess

import pytest

from pubsub_udp.wireshark.generate import dissector
from tests.ecosystem.dissecting import tshark_environment


@pytest.fixture(scope="session")
def tshark(tmp_path_factory):
    """Return every value of the fields, for each frame."""
    home = tmp_path_factory.mktemp("tshark")
    script = home / "dissector.lua"
    script.write_text(dissector())

    def run(path, *names):
        command = ["tshark", "-n", "-X", f"lua_script:{script}", "-r", path, "-Tjson", "-e_ws.lua.error"]
        command += [f"-epubsub.{name}" for name in names]
        result = subprocess.run(command, capture_output=True, text=True, env=tshark_environment(home))
        assert result.returncode == 0 and "Lua" not in result.stderr, result.stderr
        frames = [frame["_source"]["layers"] for frame in json.loads(result.stdout)]
        assert not [frame for frame in frames if "_ws.lua.error" in frame]
        return [{name: frame.get(f"pubsub.{name}", []) for name in names} for frame in frames]

    return run
