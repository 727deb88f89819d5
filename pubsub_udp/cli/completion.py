"""`pubsub-udp completion`"""

import click
from click.shell_completion import shell_complete

from pubsub_udp.cli.main import PROGRAM, verbs


@click.command(short_help="Print a completion script for a shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> int:
    """Print a script that completes verbs, flags and the broker's topics.

    \b
    Example, for ~/.bashrc:
      eval "$(pubsub-udp completion bash)"
    """
    return shell_complete(verbs, {}, PROGRAM, "_PUBSUB_UDP_COMPLETE", f"{shell}_source")
