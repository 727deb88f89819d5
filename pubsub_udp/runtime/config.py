"""`--config`: a broker's flags and limits as a TOML file."""

import difflib
import os
from pathlib import Path
from typing import Any, Final, get_type_hints

import msgspec

from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.errors import ConfigError, InvalidArgument
from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.text_files import parse_toml, read_text
from pubsub_udp.runtime.udp import check_receive_buffer

RUNTIME_KEYS: Final = {
    "listen": str,
    "metrics": str,
    "peers": list[str],
    "announce": str,
    "store": str,
    "key_file": str,
    "open": bool,
    "pcap": str,
    "receive_buffer": int,
    "offload": bool,
    "verbose": bool,
}
_TYPES: Final = RUNTIME_KEYS | get_type_hints(BrokerSettings)


def read_config(path: FilePath) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for written, value in parse_toml(read_text(path, "a broker's configuration"), path).items():
        key = written.replace("-", "_")
        try:
            if key in settings:
                raise InvalidArgument("it is given twice")
            settings[key] = _checked(key, value)
        except (InvalidArgument, msgspec.ValidationError) as error:
            raise ConfigError(f"{os.fspath(path)}: key {written!r}: {error}") from None
    for key in settings.keys() & {"pcap", "store", "key_file"}:
        settings[key] = Path(path).parent / settings[key]
    return settings


def _checked(key: str, value: object) -> object:
    if key not in _TYPES:
        close = difflib.get_close_matches(key.lower(), _TYPES, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(sorted(_TYPES))}"
        is_table = isinstance(value, dict)
        raise InvalidArgument("keys go at the top, outside any table" if is_table else f"no such key; {hint}")
    checked = msgspec.convert(value, _TYPES[key])
    if key in ("listen", "metrics", "announce"):
        parse_address(checked)
    elif key == "peers":
        for peer in checked:
            parse_address(peer)
    elif key == "receive_buffer":
        check_receive_buffer(checked)
    elif key not in RUNTIME_KEYS:
        BrokerSettings(**{key: checked})
    return checked
