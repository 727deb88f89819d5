"""A key file is TOML with a [[key]] table for each key, so that joining several files makes a keyring."""

import json
import logging
import os
import re
import secrets
import stat
from base64 import b64encode
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, Final

import msgspec

from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.errors import ConfigError, InvalidArgument
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.text_files import parse_toml, read_text, suggestion
from pubsub_udp.transport.sealed_handshake import SECRET_SIZE

log = logging.getLogger("pubsub_udp")

MAX_KEYRING: Final = 64 << 20
_FIELDS: Final = [each.name for each in fields(Key)]
# Files that are joined each bring their own byte order mark, and one may lack its last newline.
_MARK: Final = re.compile("^\ufeff", re.MULTILINE)
_SEAM: Final = re.compile(r'^([^#\n]*(?:\]|"|true|false))\ufeff?(?=\[\[key\]\]$)', re.MULTILINE)
_LONGEST_QUOTED: Final = 20  # A longer word may be a misplaced secret.


def new_key(name: str, **rights: Any) -> Key:
    return Key(name=name, secret=secrets.token_bytes(SECRET_SIZE), **rights)


def key_table(key: Key) -> str:
    """Return the key as TOML, with an empty line after it."""
    values = vars(key) | {"secret": b64encode(key.secret).decode()}
    lines = [
        f"{name} = {json.dumps(value, ensure_ascii=False)}".replace("\x7f", "\\u007f")
        for name, value in values.items()
    ]
    return "\n".join(["[[key]]", *lines, "", ""])


def open_private(path: str, flags: int) -> int:
    """This is an `opener` for `open`, which makes a file that only its owner can read."""
    return os.open(path, flags, 0o600)


def write_key(path: FilePath, key: Key) -> None:
    """Write a new key file. Never replace a file, since a lost key cannot be made again."""
    try:
        with ExitStack() as undo:
            with open(path, "x", encoding="utf-8", opener=open_private) as file:
                undo.callback(os.unlink, path)  # A full disk leaves no half of a key.
                file.write(key_table(key))
            undo.pop_all()
    except FileExistsError:
        raise ConfigError(f"{os.fspath(path)} exists; remove it first, or choose another name") from None
    except OSError as error:
        raise ConfigError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def read_keyring_text(path: FilePath) -> str:
    """Return the file's text, with the seams between joined files mended."""
    return _SEAM.sub(r"\1\n", _MARK.sub("", read_text(path, "a key file", MAX_KEYRING)))


def parse_keyring(text: str, path: FilePath) -> Keyring:
    name = os.fspath(path)
    document = parse_toml(text, path, may_quote=False)
    tables = document.get("key")
    if not isinstance(tables, list) or not tables or len(document) > 1:
        raise ConfigError(
            f"{name} is not a key file, which holds only [[key]] tables; make one with `pubsub-udp keygen`"
        )
    try:
        return Keyring([_key(table, number) for number, table in enumerate(tables, 1)])
    except InvalidArgument as error:
        raise ConfigError(f"{name}: {error}") from None


def read_keyring(path: FilePath) -> Keyring:
    keyring = parse_keyring(read_keyring_text(path), path)
    if os.name == "posix" and (mode := os.stat(path).st_mode) & stat.S_IROTH and stat.S_ISREG(mode):
        log.warning("every user of this machine can read %s; protect it with `chmod 600`", os.fspath(path))
    return keyring


def read_key(path: FilePath) -> Key:
    keys = list(read_keyring(path).by_name.values())
    if len(keys) > 1:
        raise ConfigError(f"{os.fspath(path)} holds {len(keys)} keys; give a client the file of its own key")
    return keys[0]


def _key(table: object, number: int) -> Key:
    try:
        for name in table if isinstance(table, dict) else ():
            if name not in _FIELDS:
                shown = repr(name) if len(name) <= _LONGEST_QUOTED else f"with a name of {len(name)} letters"
                raise InvalidArgument(f"there is no field {shown}; {suggestion(name, _FIELDS)}")
        return msgspec.convert(table, Key)
    except (InvalidArgument, msgspec.ValidationError) as error:
        raise InvalidArgument(f"key {number}: {error}") from None
