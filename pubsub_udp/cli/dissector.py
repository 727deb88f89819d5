"""`pubsub-udp dissector`"""

import click

from pubsub_udp.cli import exits
from pubsub_udp.cli.running import say
from pubsub_udp.wireshark import generate
from pubsub_udp.wireshark.install import install_plugin


@click.command(short_help="Print or install the Wireshark dissector.")
@click.option("--install", is_flag=True, help="Write it to Wireshark's folder of personal Lua plugins.")
def dissector(install: bool) -> int:
    """Print the Lua dissector for Wireshark and tshark, or install it for this user.

    \b
    Examples:
      pubsub-udp dissector --install
      pubsub-udp dissector > pubsub_udp.lua
    """
    script = generate.dissector()
    if install:
        say(f"wrote the dissector to {install_plugin(script)}; Wireshark loads it when it next starts")
    else:
        click.echo(script, nl=False)
    return exits.DONE
