"""`pubsub-udp keygen`"""

from pathlib import Path
from typing import Any

import click

from pubsub_udp.cli import exits
from pubsub_udp.cli.running import say
from pubsub_udp.runtime.key_files import new_key, write_key

EVERYTHING = {
    "publish": ("#",),
    "subscribe": ("#",),
    "serve": ("*",),
    "call": ("*",),
    "admin": True,
    "peer": True,
}


@click.command(short_help="Make a key file.")
@click.argument("file", type=click.Path(dir_okay=False))
@click.option("--name", help="The key's name.  [default: the file's, without its ending]")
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
def keygen(file: str, name: str | None, names: tuple[str, ...], **rights: Any) -> int:
    """Make a key file, which both a client and a broker accept. Only its owner can read it.

    With no rights given, the key has all. Options can be repeated. Joined key files are a broker's keyring.

    \b
    Examples:
      pubsub-udp keygen admin.key
      pubsub-udp keygen gateway.key --publish 'sensors/#'
      (umask 077; cat admin.key gateway.key > broker.keys)
    """
    is_limited = any(rights.values())
    key = new_key(
        Path(file).stem if name is None else name,
        names=names or ("*",),
        **(rights if is_limited else EVERYTHING),
    )
    write_key(file, key)
    say(f"wrote the key {key.name!r} to {file}" + ("" if is_limited else ", with all rights"))
    return exits.DONE
