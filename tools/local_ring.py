"""Start a ring of brokers on this machine, to try things out. Ctrl-C ends them and removes their stores."""

import shlex
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click

from pubsub_udp import blocking
from pubsub_udp.wire.header import DEFAULT_PORT
from tools.broker_processes import BrokerProcess, clean_up_on_signals, ring


def explain(members: list[BrokerProcess]) -> None:
    click.echo(f"A ring of {len(members)} is running. Its logs are in {members[0].log.parent}.\n")
    for member in members:
        click.echo(f"  {member.name}  {member.address}  pid {member.process.pid}")
    program = shlex.quote(str(Path(sys.executable).with_name("pubsub-udp")))
    owner = owner_of("news", members)
    click.echo(f"""
Try these, each in a terminal of its own:

  export PUBSUB_UDP_BROKER={",".join(member.address for member in members)}
  {program} status --watch
  {program} sub news --durable reader
  seq 100000 | {program} pub news -l --rate 10

Then kill {owner.name}, which owns the topic news. The numbers pause, and go on without a hole:

  kill -9 {owner.process.pid}

Ctrl-C ends the ring.""")


def owner_of(topic: str, members: list[BrokerProcess]) -> BrokerProcess:
    with blocking.connect(members[0].address) as client:
        client.create_topic(topic)
    return next(member for member in members if topic in member.status()["ring"]["owned"])


def report_deaths(members: list[BrokerProcess]) -> None:
    """Report members that die. Never return, since those that were restarted by hand still use the folder."""
    living = list(members)
    while True:
        time.sleep(0.2)
        for member in [each for each in living if each.process.poll() is not None]:
            living.remove(member)
            peers = [f"--peer={each.address}" for each in living[:1]]
            command = [word for word in member.command if not word.startswith("--peer")] + peers
            click.echo(f"\n{member.name} has ended. To bring it back:\n\n  {shlex.join(command)}")


@click.command(help=__doc__)
@click.option("--members", "size", type=click.IntRange(1, 50), default=5, show_default=True)
@click.option("--copies", type=click.IntRange(1, 255), default=3, show_default=True)
@click.option("--store/--no-store", default=True, show_default=True)
@click.option(
    "--port",
    type=click.IntRange(0, 65000),
    default=DEFAULT_PORT,
    show_default=True,
    help="The first member's; the others follow it. 0 picks free ones.",
)
def main(size: int, copies: int, store: bool, port: int) -> None:
    clean_up_on_signals()
    click.echo(f"Starting {size} brokers...", err=True)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="ring-") as folder,
        ring(size, Path(folder), store, copies, port) as members,
    ):
        explain(members)
        report_deaths(members)


if __name__ == "__main__":
    main()
