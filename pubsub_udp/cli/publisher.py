"""`pubsub-udp publisher`"""

from typing import Any

import click

from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.terminal.publishing import PublisherTerminal
from pubsub_udp.cli.terminal.session import run_terminal


@click.command(short_help="Create topics and publish, interactively.")
@client_options
def publisher(**options: Any) -> int:
    """Create topics and publish, in a terminal that shows each ACK and outcome.

    \b
    Example:
      pubsub-udp publisher
      publisher> CREATE weather
      publisher> PUBLISH weather rain at noon
    """
    return run_terminal(PublisherTerminal, options)
