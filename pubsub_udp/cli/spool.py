"""`pubsub-udp spool`"""

import base64
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final

import click

from pubsub_udp.cli import exits
from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.running import run, say
from pubsub_udp.errors import PubSubError
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.spool.salvage import salvage
from pubsub_udp.spool.schema import require_spool
from pubsub_udp.spool.summary import SetAsideMessage, Summary, set_aside_messages, summarize
from pubsub_udp.text import counted, printable

MOST_HELD: Final = 100  # lines of the log


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Show what waits as JSON.")
@click.option("--send", is_flag=True, help="Send what waits. The client's options below apply to this.")
@click.option("--set-aside", is_flag=True, help="Print the messages that cannot be sent, as lines of JSON.")
@click.option("--salvage", "salvages", is_flag=True, help="Rebuild a damaged spool from all that is sound.")
@client_options
def spool(folder: Path, as_json: bool, send: bool, set_aside: bool, salvages: bool, **options: Any) -> int:
    """Show what waits in the folder of a --spool, or send it.

    With --send, exit status 0 means that the broker confirmed it all.

    \b
    Examples:
      pubsub-udp spool /var/lib/probe
      pubsub-udp spool /var/lib/probe --send -b gateway:50003
    """
    if as_json + send + set_aside + salvages > 1:
        raise click.UsageError("Give only one of --json, --send, --set-aside and --salvage.")
    folder = Path(os.path.expanduser(folder))
    require_spool(folder)
    if send:
        return run(lambda: _send(folder, options))
    if salvages:
        kept, damaged, lost, old = salvage(folder)
        say(
            f"kept {counted(kept, 'message')}, set aside {damaged:,}, and lost"
            f" {'an unknown number' if lost is None else f'{lost:,}'}; the old database is now {old}"
        )
    elif set_aside:
        for message in set_aside_messages(folder):
            click.echo(json.dumps(_as_document(message)))
    elif as_json:
        click.echo(json.dumps(asdict(summarize(folder))))
    else:
        click.echo("\n".join(map(printable, _lines(summarize(folder)))))
    return exits.DONE


async def _send(folder: Path, options: dict[str, Any]) -> None:
    with _each_error_once():
        async with connect(spool=folder, **options) as client:
            waiting = client.spooled
            await client.flush()
    say(f"sent {counted(waiting, 'message')}")


@contextmanager
def _each_error_once() -> Iterator[None]:
    """Hold back the errors that the client logs, and leave out the one with which the block fails."""
    log, failure = logging.getLogger("pubsub_udp"), ""
    held: list[tuple[str, logging.LogRecord]] = []

    def hold(record: logging.LogRecord) -> bool:
        error = next((each for each in record.args or () if isinstance(each, PubSubError)), None)
        if error is None or len(held) >= MOST_HELD:
            return True
        held.append((str(error), record))
        return False

    log.addFilter(hold)
    try:
        yield
    except PubSubError as error:
        failure = str(error)
        raise
    finally:
        log.removeFilter(hold)
        for text, record in held:
            if text not in failure:
                log.handle(record)


def _as_document(message: SetAsideMessage) -> dict[str, Any]:
    document = message._asdict()
    payload = document.pop("payload")
    try:
        return document | {"payload": payload.decode()}
    except UnicodeDecodeError:
        return document | {"payload_base64": base64.b64encode(payload).decode()}


def _lines(summary: Summary) -> Iterator[str]:
    yield f"{counted(summary.waiting, 'message')} waiting" + (
        f", from {summary.name!r}" if summary.name else ""
    )
    for each in summary.topics:
        since = "a time that is not known"
        if each.oldest is not None:
            since = f"{datetime.fromtimestamp(each.oldest, UTC):%Y-%m-%d %H:%M:%S} UTC"
        dropped = f"; {each.dropped:,} dropped" if each.dropped else ""
        amount = f"{counted(each.messages, 'message')}, {counted(each.bytes, 'byte')}"
        yield f"  {each.topic}: {amount}, since {since}{dropped}"
    if summary.set_aside:
        yield "set aside, which --set-aside prints:"
    for aside in summary.set_aside:
        yield f"  {aside.topic}: {counted(aside.messages, 'message')}: {aside.reason}"
