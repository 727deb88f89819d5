"""Adds keys to a keyring and revokes them, and leaves the rest of the file as its owner wrote it.

The text is edited line by line, since joined key files need not be valid TOML. The new text must read back as
exactly the intended keys. It goes into a lock file, which is then renamed over the keyring. So a broker that
reloads sees the old file or the new one, and two edits at once cannot undo each other.
"""

import codecs
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import BinaryIO, Final

from pubsub_udp.broker.keys import Key
from pubsub_udp.errors import ConfigError
from pubsub_udp.runtime.key_files import (
    MAX_KEYRING,
    key_table,
    open_private,
    parse_keyring,
    read_keyring_text,
)

MOST_NAMED: Final = 5  # keys in an error message
_BEFORE_HEADER: Final = re.compile(r"""^(?=[ \t]*\[\[[ \t]*(?:key|"key"|'key')[ \t]*\]\])""", re.MULTILINE)
_COMMENT_OR_BLANK: Final = re.compile(r"^[ \t]*(?:#.*\n?|\n)", re.MULTILINE)
_ENCODINGS: Final = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

# This takes a keyring's text and keys, and returns the new text with the keys that it should hold.
Edit = Callable[[str, list[Key]], tuple[str, list[Key]]]


def add_keys(path: str, new: Sequence[Key]) -> None:
    """Append the keys. Make the keyring if there is none."""

    def append(text: str, keys: list[Key]) -> tuple[str, list[Key]]:
        names = {key.name for key in keys}
        if taken := [key.name for key in new if key.name in names]:
            raise ConfigError(f"{path} already has {_listed(taken)}; revoke first, or choose other names")
        separator = "" if not text or text.endswith("\n\n") else "\n" if text.endswith("\n") else "\n\n"
        return text + separator + "".join(map(key_table, new)), [*keys, *new]

    _change(path, append, may_create=True)


def revoke_keys(path: str, names: Collection[str], today: date) -> None:
    """Put a comment in the place of each key, so that the comments above it do not seem to be the next's."""

    def remove(text: str, keys: list[Key]) -> tuple[str, list[Key]]:
        if unknown := sorted(set(names) - {key.name for key in keys}):
            raise ConfigError(f"{path} lacks {_listed(unknown)}, so nothing was revoked; check the names")
        if not (kept := [key for key in keys if key.name not in names]):
            raise ConfigError(f"{path} would be empty, and a broker would keep its old keys; add one first")
        pieces = _BEFORE_HEADER.split(text)
        for number, (key, table) in enumerate(zip(keys, pieces[1:], strict=False), 1):
            if key.name in names:
                comments = _COMMENT_OR_BLANK.findall(table)
                pieces[number] = f"# revoked {key.name!r} on {today}\n{''.join(comments)}"
        return "".join(pieces), kept

    _change(path, remove, may_create=False)


def _change(path: str, edit: Edit, may_create: bool) -> None:
    target = Path(os.path.realpath(path))  # A link stays a link.
    with _replacing(target) as file:
        is_new = may_create and not (target.exists() and target.stat().st_size)
        old = "" if is_new else read_keyring_text(path)
        text, wanted = edit(old, [] if is_new else _keys_in(old, path))
        try:
            is_right = _keys_in(text, path) == wanted
        except ConfigError:
            is_right = False
        if not is_right:
            raise ConfigError(f"{path} does not have a line [[key]] for each key; edit it by hand")
        content = _encoded_like(b"" if is_new else target.read_bytes(), text)
        if len(content) > MAX_KEYRING:
            raise ConfigError(f"{path} would be over {MAX_KEYRING >> 20} MiB, which no broker reads")
        file.write(content)


def _keys_in(text: str, path: str) -> list[Key]:
    return list(parse_keyring(text, path).by_name.values())


@contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the target's place, owner and permissions if the block succeeds."""
    lock = target.with_name(f"{target.name}.lock")
    if target.exists() and not target.is_file():
        raise ConfigError(f"{target} is not a regular file, so it cannot be edited as a keyring")
    try:
        file = open(lock, "xb", opener=open_private)  # noqa: SIM115 (It is closed below.)
    except FileExistsError:
        raise ConfigError(f"another keygen is changing {target}; if none is, remove {lock}") from None
    try:
        with file:
            if target.exists():
                old, new = target.stat(), lock.stat()
                if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                    os.chown(lock, old.st_uid, old.st_gid)
                shutil.copystat(target, lock)
            yield file
            file.flush()
            os.fsync(file.fileno())
        lock.replace(target)
    except BaseException:
        lock.unlink(missing_ok=True)
        raise
    sync_folder(target.parent)  # A power cut must not bring a revoked key back.


def sync_folder(folder: Path) -> None:
    """Put the names in the folder on the disk, where the system and the folder's permissions allow that."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


def _encoded_like(original: bytes, text: str) -> bytes:
    """Encode the text with the original's byte order mark, encoding and first line ending."""
    mark = next((each for each in _ENCODINGS if original.startswith(each)), b"")
    encoding = _ENCODINGS.get(mark, "utf-8")
    ending = re.search(r"\r\n|\r|\n", original.decode(encoding))
    return mark + text.replace("\n", ending[0] if ending else "\n").encode(encoding)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return f"the key{'s' * (len(names) > 1)} {', '.join(map(repr, names[:MOST_NAMED]))}{more}"
