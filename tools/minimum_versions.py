"""Print pip constraints that pin each runtime dependency to the minimum that setup.cfg declares."""

import re
import sys
from configparser import ConfigParser
from pathlib import Path

SETUP = Path(__file__).parents[1] / "setup.cfg"


def minimum_versions(setup: str) -> list[str]:
    config = ConfigParser()
    config.read_string(setup)
    declared = config["options"]["install_requires"] + config["options.extras_require"]["analysis"]
    pins = []
    for requirement in declared.strip().splitlines():
        found = re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)[^;]*(;.*)?", requirement)
        if found is None:
            sys.exit(f"setup.cfg declares no minimum for {requirement!r}; add one with >=")
        pins.append(f"{found[1]}=={found[2]}{found[3] or ''}")
    return pins


if __name__ == "__main__":
    print(*minimum_versions(SETUP.read_text()), sep="\n")
