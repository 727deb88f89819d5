"""`pubsub-udp keygen`"""

import os
import re
from collections import Counter
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import Any, Final

import click

from pubsub_udp.broker.keys import Key
from pubsub_udp.cli import exits
from pubsub_udp.cli.keyring_edits import add_keys, revoke_keys, sync_folder
from pubsub_udp.cli.running import say
from pubsub_udp.errors import ConfigError, InvalidArgument
from pubsub_udp.runtime.key_files import MAX_KEYRING, new_key, write_key
from pubsub_udp.runtime.text_files import read_text
from pubsub_udp.text import counted

EVERYTHING = {
    "publish": ("#",),
    "subscribe": ("#",),
    "serve": ("*",),
    "call": ("*",),
    "admin": True,
    "peer": True,
}
MAX_KEYS: Final = 100_000  # in one call
PLACEHOLDER: Final = "{name}"
RELOAD: Final = "a running broker needs a reload: send it SIGHUP, or use `systemctl reload`"
# With one of these, a name would widen the rights that it is put into, or lead out of the folder.
_UNSAFE: Final = re.compile(r"[/\\+#*{}]|^\$")


@click.command(short_help="Make or revoke keys.")
@click.argument("file", type=click.Path())
@click.option(
    "--name", help="The key's name, or with --count their start.  [default: the file's, without its ending]"
)
@click.option("--publish", metavar="PATTERN", multiple=True, help="Topics that it may publish on.")
@click.option("--subscribe", metavar="PATTERN", multiple=True, help="Topics that it may subscribe to.")
@click.option(
    "--serve", metavar="COMMAND", multiple=True, help="Commands that it may serve. A final * is any ending."
)
@click.option("--call", metavar="COMMAND", multiple=True, help="Commands that it may call.")
@click.option("--admin", is_flag=True, help="It may see the status and the trace, evict, and drop topics.")
@click.option("--peer", is_flag=True, help="A broker may link with it, and is then trusted with everything.")
@click.option(
    "--client-name",
    "names",
    metavar="NAME",
    multiple=True,
    help="Names that its clients may take.  [default: *]",
)
@click.option(
    "--count", metavar="N", type=click.IntRange(1, MAX_KEYS), help="Make N numbered keys in the folder FILE."
)
@click.option(
    "--names-from",
    metavar="LIST",
    type=click.Path(dir_okay=False),
    help="Make a key in the folder FILE for each line of this file.",
)
@click.option(
    "--keyring",
    metavar="FILE",
    type=click.Path(dir_okay=False),
    help="Add the keys to this broker's file too.",
)
@click.option("--revoke", metavar="NAME", multiple=True, help="Remove this key from the keyring FILE.")
@click.option(
    "--revoke-from",
    metavar="LIST",
    type=click.Path(dir_okay=False),
    help="Remove the key that each line of this file names.",
)
def keygen(file: str, revoke: tuple[str, ...], revoke_from: str | None, **making: Any) -> int:
    """Make a key file, which both a client and a broker accept. Only its owner can read it.

    With no rights given, the key has all. Rights can be repeated. Joined key files are a broker's keyring.
    With --count, --names-from or --keyring, {name} in a right stands for each key's name.
    Many keys are made or revoked all together, or not at all.

    \b
    Examples:
      pubsub-udp keygen admin.key --keyring broker.keys
      pubsub-udp keygen keys --count 200 --name probe --publish 'sensors/{name}/#' --keyring broker.keys
      pubsub-udp keygen broker.keys --revoke probe-007 --revoke probe-019
    """
    if not revoke and revoke_from is None:
        _make(Path(file), **making)
        return exits.DONE
    if any(value not in (None, (), False) for value in making.values()):
        raise click.UsageError("--revoke and --revoke-from go with no flag that makes keys")
    names = {*revoke, *([] if revoke_from is None else _read_names(revoke_from))}
    revoke_keys(file, names, date.today())
    say(f"revoked {counted(len(names), 'key')} in {file}; {RELOAD}")
    return exits.DONE


def _make(
    place: Path,
    name: str | None,
    count: int | None,
    names_from: str | None,
    keyring: str | None,
    names: tuple[str, ...],
    **given: Any,
) -> None:
    is_limited, is_bulk = any(given.values()), count is not None or names_from is not None
    rights = {"names": names or ("*",), **(given if is_limited else EVERYTHING)}
    if names_from is not None and (count is not None or name is not None):
        raise click.UsageError("--names-from goes with neither --count nor --name")
    name = place.stem if name is None else name
    if is_bulk:
        if not is_limited:  # Otherwise every sensor would be an administrator.
            raise click.UsageError("name the rights of these keys, such as --publish 'sensors/{name}/#'")
        listed = _numbered(name, count or 0) if names_from is None else _read_names(names_from)
        _check_file_names(listed)
        files = {place / f"{each}.key": _key_from_template(each, rights) for each in listed}
        _write_all(files, place, keyring)
        say(f"wrote {counted(len(files), 'key')} to {place}, from {listed[0]}.key to {listed[-1]}.key")
    else:
        key = new_key(name, **rights) if keyring is None else _key_from_template(name, rights)
        _write_all({place: key}, None, keyring)
        say(f"wrote the key {key.name!r} to {place}" + ("" if is_limited else ", with all rights"))
        if keyring is None and _is_template(rights):
            say(f"{PLACEHOLDER} was left as it is; only --count, --names-from and --keyring fill it in")
    if keyring is not None:
        say(f"added to {keyring}; {RELOAD}")


def _numbered(start: str, count: int) -> list[str]:
    """Pad the numbers, so that the names sort in their order."""
    return [f"{start}-{number:0{len(str(count))}}" for number in range(1, count + 1)]


def _read_names(path: str) -> list[str]:
    lines = (line.strip() for line in read_text(path, "a list of names", MAX_KEYRING).split("\n"))
    names = [line for line in lines if line and not line.startswith("#")]
    if not 0 < len(names) <= MAX_KEYS:
        raise ConfigError(
            f"{path} has {counted(len(names), 'name')}; give 1 to {MAX_KEYS:,}, one on each line"
        )
    return names


def _check_file_names(names: list[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise InvalidArgument(f"the name {name!r} is listed {times} times; list it once")
        if not name.isprintable():
            raise InvalidArgument(f"the name {name!r} has a character that cannot be printed; remove it")
        _check_safe(name)


def _check_safe(name: str) -> None:
    if found := _UNSAFE.search(name):
        raise InvalidArgument(
            f"the name {name!r} cannot go into a file name or a right; remove its {found[0]}"
        )


def _is_template(rights: dict[str, Any]) -> bool:
    return any(PLACEHOLDER in each for value in rights.values() if isinstance(value, tuple) for each in value)


def _key_from_template(name: str, rights: dict[str, Any]) -> Key:
    if _is_template(rights):
        _check_safe(name)
    filled = {
        right: tuple(each.replace(PLACEHOLDER, name) for each in value) if isinstance(value, tuple) else value
        for right, value in rights.items()
    }
    return new_key(name, **filled)


def _write_all(files: dict[Path, Key], folder: Path | None, keyring: str | None) -> None:
    """Change the keyring last, since that is the one step that is not undone."""
    if keyring is not None and os.path.realpath(keyring) in map(os.path.realpath, files):
        raise click.UsageError("--keyring must be another file than the key's own")
    with ExitStack() as undo:
        if folder and not folder.is_dir():
            try:
                folder.mkdir(0o700)
            except OSError as error:
                raise ConfigError(f"cannot make the folder {folder} for the keys: {error.strerror}") from None
            undo.callback(folder.rmdir)
        for path, key in files.items():
            write_key(path, key)
            undo.callback(path.unlink)
        if keyring is not None:
            _sync(list(files), keyring)
            add_keys(keyring, list(files.values()))
        undo.pop_all()


def _sync(files: list[Path], keyring: str) -> None:
    """Put the files and their names on the disk, so that a power cut leaves no key without its file."""
    folder = files[0].resolve().parent
    try:
        for path in files:
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; {keyring} was not changed") from None
    for each in (folder, folder.parent):  # The folder may be new too.
        sync_folder(each)
