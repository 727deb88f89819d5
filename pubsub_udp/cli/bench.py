"""`pubsub-udp bench`"""

import json
import secrets
from typing import Any, Final

import click

from pubsub_udp import PubSubError, connect
from pubsub_udp.cli import exits
from pubsub_udp.cli.load.payloads import HEAD_SIZE, MAX_MESSAGES
from pubsub_udp.cli.load.plan import Plan
from pubsub_udp.cli.load.report import announcement, as_text, faults, summarise
from pubsub_udp.cli.load.topics import own_topics
from pubsub_udp.cli.load.worker_pool import open_worker_pool
from pubsub_udp.cli.options import Number, client_options, overflow_option
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import print_data
from pubsub_udp.matching.names import check_topic
from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.wire.classic import MAX_TEXT
from pubsub_udp.wire.header import MAX_MESSAGE

DEFAULT_MESSAGES: Final = 100_000
DEFAULT_BYTES: Final = 1 << 30  # This bound keeps a large --size alone from running for hours.
DEFAULT_CLASSIC_MESSAGES: Final = 100
MAX_PROCESSES: Final = 100  # of each kind
MAX_TOPICS: Final = 10_000


@click.command(short_help="Load a running broker, and report rates and latency.")
@click.option(
    "-n",
    "--messages",
    metavar="N",
    type=click.IntRange(1, MAX_MESSAGES),
    help=f"From all publishers together.  [default: {DEFAULT_MESSAGES}, or fewer to stay within 1 GiB]",
)
@click.option(
    "-s",
    "--size",
    metavar="BYTES",
    type=click.IntRange(HEAD_SIZE, MAX_MESSAGE),
    default=128,
    show_default=True,
    help="Of each message, which holds its number and its time.",
)
@click.option(
    "--publishers",
    metavar="N",
    type=click.IntRange(1, MAX_PROCESSES),
    default=1,
    show_default=True,
    help="A process each.",
)
@click.option(
    "--subscribers",
    metavar="N",
    type=click.IntRange(0, MAX_PROCESSES),
    default=1,
    show_default=True,
    help="A process each, which gets every message.",
)
@click.option(
    "--topics",
    metavar="N",
    type=click.IntRange(1, MAX_TOPICS),
    default=1,
    show_default=True,
    help="Each publisher uses them in turn.",
)
@click.option(
    "--rate",
    metavar="HZ",
    type=Number(0, 1e9, min_open=True),
    help="Messages a second, from all publishers together.",
)
@click.option(
    "--prefix",
    metavar="TOPIC",
    default="bench",
    show_default=True,
    help="The topics are PREFIX/RANDOM/NUMBER.",
)
@overflow_option
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@client_options
def bench(prefix: str, messages: int | None, as_json: bool, **options: Any) -> int:
    """Load a running broker, check every message, and report rates and latency.

    Exit status 3 means that messages were missed.

    \b
    Examples:
      pubsub-udp bench -n 1000000 --size 64
      pubsub-udp bench --publishers 2 --subscribers 4 --topics 100
      pubsub-udp bench -b broker.example:50003 -n 10000 --rate 1000 --json
    """
    usual = DEFAULT_CLASSIC_MESSAGES if options["classic"] else DEFAULT_MESSAGES
    plan = Plan(
        f"{prefix.removesuffix('/')}/{secrets.token_hex(4)}",
        options["classic"],
        messages or min(usual, DEFAULT_BYTES // options["size"]),
        **{name: options.pop(name) for name in Plan._fields[3:]},
    )
    check_topic(prefix)
    check_topic(plan.topic_names()[-1])
    if options["classic"] and plan.size > MAX_TEXT:
        raise click.UsageError(f"With --classic, --size is at most {MAX_TEXT}.")
    if options["bind"] and parse_address(options["bind"], 0)[1]:
        raise click.UsageError("Each process needs a port of its own, so give --bind without one.")

    async def job() -> int:
        async with (
            connect(**options) as client,
            own_topics(client, plan),
            open_worker_pool(plan, options) as pool,
        ):
            say(announcement(plan))
            report = summarise(plan, *await pool.run())
        await print_data((json.dumps(report) + "\n" if as_json else as_text(report)).encode())
        if problem := faults(report):
            raise PubSubError(f"{problem}; if nobody else publishes under {plan.root}/, this is a bug")
        return exits.MISSED if report["missed"] else exits.DONE

    return run(job)
