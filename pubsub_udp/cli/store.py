"""`pubsub-udp store`"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Final

import click

from pubsub_udp.cli import exits
from pubsub_udp.store.check import Report, check_store
from pubsub_udp.store.schema import VERSION
from pubsub_udp.text import printable

TOPICS_SHOWN: Final = 20


@click.group()
def store() -> None:
    """Look after the folder of a broker's --store.

    \b
    Example:
      pubsub-udp store check data
    """


@store.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(folder: Path, as_json: bool) -> int:
    """Read all of a stopped broker's store, and report what is damaged. Nothing is changed.

    The exit status is 0 if the store is sound, and 1 if it is not.

    \b
    Example:
      pubsub-udp store check data
    """
    report = check_store(folder)
    is_sound = not report.problems and not report.lost
    if as_json:
        click.echo(json.dumps({"sound": is_sound, **asdict(report)}))
    else:
        click.echo("\n".join(map(printable, _lines(report, is_sound))))
    return exits.DONE if is_sound else exits.FAILED


def _lines(report: Report, is_sound: bool) -> Iterator[str]:
    if report.version:
        yield f"version: {report.version}"
        yield f"topics: {report.topics:,}"
        yield f"durable subscriptions: {report.durable:,}"
        yield f"messages: {report.messages:,}, in {report.batches:,} batches of {report.bytes:,} bytes"
    yield from report.problems
    for topic, count in islice(report.lost.items(), TOPICS_SHOWN):
        yield f"lost: {count:,} of the messages of {topic!r}"
    if len(report.lost) > TOPICS_SHOWN:
        yield f"lost: messages of {len(report.lost) - TOPICS_SHOWN:,} more topics, which --json lists"
    if len(report.lost) > 1:
        yield f"lost in all: {sum(report.lost.values()):,} messages"
    if 0 < report.version < VERSION:
        yield "This version has no checksums, so only its structure was checked. A broker will upgrade it."
    if is_sound:
        yield "No damage was found."
    else:
        yield "The store is damaged. A broker goes on with what is sound, and reports gaps for the rest."
