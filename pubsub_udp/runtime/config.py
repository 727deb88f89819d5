"""`--config`: a broker's flags and limits as a TOML file."""

import codecs
import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any, Final, get_type_hints

import msgspec

from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.errors import ConfigError, InvalidArgument
from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.udp import check_receive_buffer

MAX_SIZE: Final = 1 << 20
RUNTIME_KEYS: Final = {
    "listen": str,
    "metrics": str,
    "peers": list[str],
    "open": bool,
    "pcap": str,
    "receive_buffer": int,
    "offload": bool,
    "verbose": bool,
}
_TYPES: Final = RUNTIME_KEYS | get_type_hints(BrokerSettings)


def read_config(path: FilePath) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for written, value in _read_table(path).items():
        key = written.replace("-", "_")
        try:
            if key in settings:
                raise InvalidArgument("it is given twice")
            settings[key] = _checked(key, value)
        except (InvalidArgument, msgspec.ValidationError) as error:
            raise ConfigError(f"{os.fspath(path)}: key {written!r}: {error}") from None
    if "pcap" in settings:
        settings["pcap"] = Path(path).parent / settings["pcap"]
    return settings


def _checked(key: str, value: object) -> object:
    if key not in _TYPES:
        close = difflib.get_close_matches(key.lower(), _TYPES, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(sorted(_TYPES))}"
        is_table = isinstance(value, dict)
        raise InvalidArgument("keys go at the top, outside any table" if is_table else f"no such key; {hint}")
    checked = msgspec.convert(value, _TYPES[key])
    if key in ("listen", "metrics"):
        parse_address(checked)
    elif key == "peers":
        for peer in checked:
            parse_address(peer)
    elif key == "receive_buffer":
        check_receive_buffer(checked)
    elif key not in RUNTIME_KEYS:
        BrokerSettings(**{key: checked})
    return checked


def _read_table(path: FilePath) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    if len(content) > MAX_SIZE:
        raise ConfigError(f"{os.fspath(path)} is over 1 MiB, so it is not a broker's configuration")
    # Windows editors add a byte order mark, and PowerShell writes UTF-16.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding)
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ConfigError(f"{os.fspath(path)}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(
            f"{os.fspath(path)} is not valid TOML: {error}{_quote_line(text, str(error))}"
        ) from None


def _quote_line(text: str, complaint: str) -> str:
    """tomllib names only a line's number, and the line shows the key."""
    found = re.search(r"at line (\d+)", complaint)
    lines = text.splitlines() or [""]
    return f": {lines[min(int(found[1]), len(lines)) - 1 if found else -1].strip()[:80]}"
