"""A broker's flags and limits are read here, from the TOML file of `--config` and from keywords."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any, Final, get_type_hints

import msgspec

from pubsub_udp.arguments import (
    LARGEST_INTEGER,
    check_flag,
    check_number,
    check_path,
    check_text,
    parse_duration,
    shown,
)
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.errors import ConfigError, InvalidArgument
from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.rotation import rotation_limit
from pubsub_udp.runtime.text_files import parse_toml, read_text, suggestion
from pubsub_udp.runtime.udp import check_receive_buffer

MQTT_KEYS: Final = {
    "mqtt": str,
    "mqtt_ws": str,
    "tls_cert": str,
    "tls_key": str,
    "mqtt_origins": list[str],
    "mqtt_plain_passwords": bool,
}
RUNTIME_KEYS: Final = {
    "listen": str,
    "metrics": str,
    "peers": list[str],
    "announce": str,
    "store": str,
    "key_file": str,
    "open": bool,
    "pcap": str,
    "pcap_seconds": float,
    "pcap_size": int,
    "pcap_files": int,
    "receive_buffer": int,
    "offload": bool,
    "verbose": bool,
    **MQTT_KEYS,
}
KEYS: Final = RUNTIME_KEYS | get_type_hints(BrokerSettings)
KEYWORDS: Final = KEYS | {"no_covering": bool}
PATH_KEYS: Final = ("pcap", "store", "key_file", "tls_cert", "tls_key")
ROTATION_KEYS: Final = ("pcap_seconds", "pcap_size", "pcap_files")


def broker_options(config: FilePath | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the file's settings, overruled by those keywords that are not None."""
    if config is not None:
        check_path("config", config)
    for key in keywords:
        if key not in KEYWORDS:
            raise InvalidArgument(f"a broker has no option {key!r}; {suggestion(key, KEYWORDS)}")
    given = {key: _of_right_type(key, value) for key, value in keywords.items() if value is not None}
    if given.pop("no_covering", False):
        given["covering"] = False
    return ({} if config is None else read_config(config)) | given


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
    for key in settings.keys() & PATH_KEYS:
        settings[key] = Path(path).parent / settings[key]
    return settings


def _of_right_type(key: str, value: Any) -> Any:
    """Return the value as its setting holds it. A whole number may be written as 1e9, or as infinity."""
    kind = KEYWORDS[key]
    if key in PATH_KEYS:
        check_path(key, value)
        return os.fsdecode(value)
    if key in ROTATION_KEYS:
        return rotation_limit(key, value)
    if key == "keep" and isinstance(value, str | timedelta):
        return parse_duration(value) if isinstance(value, str) else value.total_seconds()
    if kind is bool:
        check_flag(key, value)
    elif kind is str:
        check_text(key, value)
    elif kind in (int, float):
        check_number(key, value)
        if key == "receive_buffer":
            check_receive_buffer(value)
        value = min(value, LARGEST_INTEGER)  # The status is JSON, which has no infinity.
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
    elif not all(isinstance(each, str) for each in (value if isinstance(value, list | tuple) else [value])):
        form = "SCHEME://HOST:PORT" if key == "mqtt_origins" else "HOST:PORT"
        raise InvalidArgument(f"{key} must be a list of {form!r}, not {shown(value)}")
    return value


def _checked(key: str, value: object) -> object:
    if key not in KEYS:
        if isinstance(value, dict):
            raise InvalidArgument("keys go at the top, outside any table")
        raise InvalidArgument(f"no such key; {suggestion(key, KEYS)}")
    if key in ROTATION_KEYS:  # A size may be a number or a text.
        return rotation_limit(key, value)
    checked = _of_right_type(key, msgspec.convert(value, float | str if key == "keep" else KEYS[key]))
    if key in ("listen", "metrics", "announce", "mqtt", "mqtt_ws"):
        parse_address(checked)
    elif key == "peers":
        for peer in checked:
            parse_address(peer)
    elif key not in RUNTIME_KEYS:
        BrokerSettings(**{key: checked})
    return checked
