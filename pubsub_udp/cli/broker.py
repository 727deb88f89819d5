"""`pubsub-udp broker`"""

from typing import Any

import click
import trio

from pubsub_udp.cli import exits
from pubsub_udp.cli.options import Number, offload_option, pcap_option
from pubsub_udp.cli.running import run, say
from pubsub_udp.runtime.addresses import DEFAULT_ADDRESS
from pubsub_udp.runtime.broker import Broker


@click.command()
@click.option(
    "--listen", metavar="HOST:PORT", default=DEFAULT_ADDRESS, show_default=True, help="Port 0 picks one."
)
@click.option("--name", help="This broker's name.")
@click.option("--open", is_flag=True, help="Allow an address other than loopback. Anyone there may connect.")
@click.option("--strict-topics", is_flag=True, help="Topics must be created before they are used.")
@click.option(
    "--overflow",
    type=click.Choice(["wait", "drop"]),
    help="With drop, no slow subscriber holds a publisher back.  [default: wait]",
)
@click.option(
    "--grace",
    metavar="SECONDS",
    type=Number(0),
    help="How long a silent client's subscriptions are kept.  [default: 120]",
)
@click.option("-v", "--verbose", is_flag=True, help="Say who comes and goes.")
@pcap_option
@offload_option
def broker(verbose: bool, **options: Any) -> int:
    """Run a broker, until Ctrl-C or SIGTERM.

    \b
    Example:
      pubsub-udp broker --listen 0.0.0.0:50003 --open --pcap broker.pcap
    """

    async def serve() -> None:
        async with Broker(**options) as running:
            say(f"listening on {running.address}")
            try:
                await trio.sleep_forever()
            finally:
                if malformed := running.status()["dropped"]["malformed"]:
                    say(f"dropped {malformed} malformed datagram(s)")

    return run(serve, on_sigterm=lambda: exits.DONE, verbose=verbose)
