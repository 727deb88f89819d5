"""`pubsub-udp subscriber`"""

from typing import Any

import click

from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.terminal.session import run_terminal
from pubsub_udp.cli.terminal.subscribing import SubscriberTerminal


@click.command(short_help="Subscribe and unsubscribe, interactively.")
@client_options
def subscriber(**options: Any) -> int:
    """Subscribe and unsubscribe, in a terminal that shows messages as they arrive.

    \b
    Example:
      pubsub-udp subscriber
      subscriber> SUBSCRIBE weather
    """
    return run_terminal(SubscriberTerminal, options)
