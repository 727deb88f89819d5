"""`pubsub-udp demo`"""

from collections.abc import Sequence

import click
from click.core import ParameterSource

from pubsub_udp.cli.demo_loss import show_loss
from pubsub_udp.cli.options import Number
from pubsub_udp.cli.running import run
from pubsub_udp.cli.topology.files import example_names, read_cases
from pubsub_udp.cli.topology.walkthrough import play_all
from pubsub_udp.cluster.tree.router import MODELS


@click.command(short_help="Show messages crossing a lossy link, or a network.")
@click.option(
    "--messages",
    metavar="N",
    type=click.IntRange(1, 1_000_000),
    default=3000,
    show_default=True,
    help="To publish.",
)
@click.option(
    "--loss", metavar="PERCENT", type=Number(0, 30), default=5.0, show_default=True, help="Each way."
)
@click.option(
    "--pcap", metavar="FILE", type=click.Path(dir_okay=False), help="Keep the broker's capture here."
)
@click.option(
    "--topology",
    metavar="FILE",
    help=f"Play a network of brokers instead: a JSON or TOML file, or one of {', '.join(example_names())}.",
)
@click.option("--routing", type=click.Choice(list(MODELS)), help="Overrule the topology's model.")
@click.option("--rendezvous", metavar="NAME", help="Overrule which of its brokers is the root.")
@click.option("--no-covering", is_flag=True, help="Play the topology without covering.")
@click.option("--no-pause", is_flag=True, help="On a terminal too, do not wait between its steps.")
@click.pass_context
def demo(
    context: click.Context,
    messages: int,
    loss: float,
    pcap: str | None,
    topology: str | None,
    routing: str | None,
    rendezvous: str | None,
    no_covering: bool,
    no_pause: bool,
) -> int:
    """Send messages over a long, lossy link, with and without repair, and measure the loss from a capture.

    Then stage an incident, and give its verdict.
    With --topology, start a network of brokers and show its routing step by step.

    \b
    Examples:
      pubsub-udp demo --loss 20 --pcap demo.pcap
      pubsub-udp demo --topology six-brokers --routing flood
    """
    if topology is None:
        _refuse(context, ("routing", "rendezvous", "no_covering", "no_pause"), "needs --topology")
        return show_loss(messages, loss, pcap)
    _refuse(context, ("messages", "loss", "pcap"), "does not go with --topology")
    cases = read_cases(topology)
    return run(lambda: play_all(cases, routing, rendezvous, no_covering, not no_pause), verbose=False)


def _refuse(context: click.Context, options: Sequence[str], why: str) -> None:
    for name in options:
        if context.get_parameter_source(name) != ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} {why}")
