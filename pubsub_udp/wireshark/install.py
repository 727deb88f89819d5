"""Puts the dissector where Wireshark loads personal Lua plugins from."""

import os
import sys
from pathlib import Path
from typing import Final

from pubsub_udp.errors import PubSubError

PLUGIN_NAME: Final = "pubsub_udp.lua"


def plugin_folder() -> Path:
    """Return the folder that `tshark -G folders` calls "Personal Lua Plugins". macOS has that of Linux."""
    if sys.platform != "win32":
        return Path.home() / ".local" / "lib" / "wireshark" / "plugins"
    if configuration := os.environ.get("WIRESHARK_CONFIG_DIR"):
        return Path(configuration, "plugins")
    return Path(os.environ.get("APPDATA") or Path.home() / "AppData" / "Roaming", "Wireshark", "plugins")


def install_plugin(script: str) -> Path:
    """Write the script over any earlier copy, since Wireshark refuses a second one, and return its path."""
    cure = "save the output of `pubsub-udp dissector` in a Lua plugins folder that `tshark -G folders` names"
    try:
        path = plugin_folder() / PLUGIN_NAME
    except RuntimeError:
        raise PubSubError(f"cannot install the dissector: this user has no home folder; {cure}") from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script, encoding="utf-8")
    except OSError as error:
        raise PubSubError(f"cannot install the dissector as {path}: {error.strerror}; {cure}") from None
    return path
