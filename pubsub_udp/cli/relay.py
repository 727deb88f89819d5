"""`pubsub-udp relay`"""

import json
import math
from dataclasses import asdict

import click
import trio

from pubsub_udp.cli import exits
from pubsub_udp.cli.options import POSITIVE, Number, pcap_options
from pubsub_udp.cli.queued_stderr import queued_stderr
from pubsub_udp.cli.running import run, say
from pubsub_udp.runtime.rotation import rotation_of
from pubsub_udp.runtime.trio.relay import Relay, open_relay
from pubsub_udp.sim.faults import Faults

PERCENT = Number(0, 100)
MILLISECONDS = Number(0, 3_600_000)


@click.command(short_help="Be a bad link, to try things out.")
@click.argument("listen")
@click.argument("target")
@click.option("--loss", metavar="PERCENT", type=PERCENT, default=0.0, help="Drop datagrams.")
@click.option("--burst", metavar="N", type=Number(1), default=1.0, help="Drop N in a row, on average.")
@click.option("--duplicate", metavar="PERCENT", type=PERCENT, default=0.0, help="Send datagrams twice.")
@click.option(
    "--reorder", metavar="PERCENT", type=PERCENT, default=0.0, help="Let others overtake datagrams."
)
@click.option("--delay", metavar="MS", type=MILLISECONDS, default=0.0, help="Each way.")
@click.option("--jitter", metavar="MS", type=MILLISECONDS, default=0.0, help="Up to this much more or less.")
@click.option("--bandwidth", metavar="MBIT/S", type=POSITIVE, help="Each way, behind a queue of 100 ms.")
@click.option("--seed", type=int, help="Make the same choices as in another run.")
@click.option("--json", "as_json", is_flag=True, help="At the end, print the counts as JSON.")
@pcap_options
def relay(
    listen: str,
    target: str,
    loss: float,
    burst: float,
    duplicate: float,
    reorder: float,
    delay: float,
    jitter: float,
    bandwidth: float | None,
    seed: int | None,
    as_json: bool,
    pcap: str | None,
    pcap_seconds: float | None,
    pcap_size: str | None,
    pcap_files: int | None,
) -> int:
    """Be a bad link, in both directions, between clients that call LISTEN and a broker at TARGET.

    On Ctrl-C or SIGTERM it says what it did.

    \b
    Example:
      pubsub-udp relay 127.0.0.1:50004 127.0.0.1:50003 --loss 5 --delay 20
    """
    rotation = rotation_of(pcap, pcap_seconds, pcap_size, pcap_files)
    faults = Faults(
        loss=loss / 100,
        burst=burst,
        duplicate=duplicate / 100,
        reorder=reorder / 100,
        delay=delay / 1000,
        jitter=jitter / 1000,
        bandwidth=bandwidth * 1e6 if bandwidth else math.inf,
    )

    async def serve() -> None:
        async with open_relay(listen, target, faults, seed, pcap, rotation) as running:
            say(f"listening on {running.address}")
            try:
                await trio.sleep_forever()
            finally:
                _report(running, as_json)

    with queued_stderr():
        return run(serve, on_sigterm=lambda: exits.DONE)


def _report(running: Relay, as_json: bool) -> None:
    directions = {"to_target": running.to_target.counts, "to_clients": running.to_clients.counts}
    if as_json:
        click.echo(json.dumps({name: asdict(counts) for name, counts in directions.items()}))
        return
    for name, counts in directions.items():
        figures = ", ".join(f"{figure} {what}" for what, figure in asdict(counts).items())
        say(f"{name.replace('_', ' ')}: {figures}")
