"""`pubsub-udp broker`"""

import logging
from functools import partial
from typing import Any

import click
import trio
from click.core import ParameterSource

from pubsub_udp.arguments import parse_duration
from pubsub_udp.broker.logged_event import LoggedEvent
from pubsub_udp.broker.settings import MAX_COPIES, ROUTINGS
from pubsub_udp.cli import exits
from pubsub_udp.cli.broker_log import FORMATS, LEVELS, BrokerLog, broker_log
from pubsub_udp.cli.options import HISTORY, Number, offload_option, pcap_options
from pubsub_udp.cli.running import until_signal
from pubsub_udp.errors import PubSubError
from pubsub_udp.runtime.addresses import DEFAULT_ADDRESS
from pubsub_udp.runtime.trio.broker import StandaloneBroker
from pubsub_udp.transport.link_options import LINKS, REPAIR_MODES
from pubsub_udp.wire.header import MAX_DATAGRAM, MIN_DATAGRAM_LIMIT

log = logging.getLogger("pubsub_udp")


async def _serve(running: StandaloneBroker, output: BrokerLog) -> None:
    async with running:
        running.report_dropped_log_lines(output.dropped_lines)
        output.announce_ready(running.address, running.metrics_address)
        log.info("%s", LoggedEvent("the broker has started", "started"))
        try:
            await trio.sleep_forever()
        finally:
            log.info("%s", LoggedEvent("the broker is stopping", "stopping"))
            if malformed := running.malformed_datagrams:
                log.warning("dropped %d malformed datagram(s)", malformed)


def _reload_keys(running: StandaloneBroker) -> None:
    if not running.has_keys:
        log.warning("ignored SIGHUP, since there is no --key-file to reload; SIGTERM stops the broker")
        return
    try:
        running.reload_keys()
        log.info("%s", LoggedEvent("reloaded the keys", "keys reloaded"))
    except PubSubError as error:
        log.error("%s", LoggedEvent(f"kept the old keys: {error}", "reload failed"))


@click.command()
@click.option("--listen", metavar="HOST:PORT", help=f"Port 0 picks one.  [default: {DEFAULT_ADDRESS}]")
@click.option("--name", help="This broker's name.  [default: its address]")
@click.option("--peer", "peers", metavar="HOST:PORT", multiple=True, help="A broker to link to. Repeatable.")
@click.option(
    "--routing",
    type=click.Choice(list(ROUTINGS)),
    help="The same at all linked brokers.  [default: advertise]",
)
@click.option(
    "--copies",
    metavar="N",
    type=click.IntRange(1, MAX_COPIES),
    help="Of each topic in a ring, with the owner's.  [default: 3]",
)
@click.option(
    "--announce", metavar="HOST:PORT", help="Where a ring's members and clients reach it, if not at --listen."
)
@click.option(
    "--store", metavar="DIR", type=click.Path(), help="Keep messages on disk, and confirm them only then."
)
@click.option(
    "--keep",
    metavar="DURATION",
    type=parse_duration,
    help="Keep messages for that long though nobody has subscribed, for `sub --since`: 7d, 24h, 90m, 30s."
    " They outlast a restart only with a store or in a ring.",
)
@click.option("--no-covering", is_flag=True, help="Pass on a subscription even if a wider one covers it.")
@click.option("--rendezvous", metavar="NAME", help="The rendezvous broker.  [default: the first by name]")
@click.option(
    "--config", metavar="FILE.toml", type=click.Path(), help="Flags and limits. A flag overrules it."
)
@click.option(
    "--key-file",
    metavar="FILE",
    type=click.Path(),
    help="Admit only these keys, and seal all traffic. SIGHUP reloads it.",
)
@click.option(
    "--classic/--no-classic",
    default=None,
    help="Speak the classic dialect too.  [default: on loopback, without keys]",
)
@click.option(
    "--open",
    is_flag=True,
    help="Allow an address other than loopback, without keys. Anyone there may connect.",
)
@click.option("--strict-topics", is_flag=True, help="Topics must be created before they are used.")
@click.option("--history", metavar="N", type=HISTORY, help="Messages that a topic keeps.  [default: 0]")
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
@click.option(
    "--link",
    type=click.Choice(LINKS),
    help="With metered, its links to peers spend the fewest bytes: rare heartbeats, slow retries.",
)
@click.option(
    "--repair",
    type=click.Choice(list(REPAIR_MODES)),
    help="Redundancy against loss, for peers and for clients that do not choose.  [default: auto]",
)
@click.option(
    "--mtu",
    metavar="BYTES",
    type=click.IntRange(MIN_DATAGRAM_LIMIT, MAX_DATAGRAM),
    help=f"The largest datagram, without UDP and IP headers.  [default: {MAX_DATAGRAM}]",
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics there, over HTTP.")
@click.option(
    "--log-format",
    type=click.Choice(FORMATS),
    default="text",
    show_default=True,
    help="With json, each line of the log is an object with fields.",
)
@click.option(
    "--log-level",
    type=click.Choice(LEVELS, case_sensitive=False),
    default="info",
    show_default=True,
    help="With warning, arrivals and departures are left out. With debug, it is as with -v.",
)
@click.option("-v", "--verbose", is_flag=True, help="Log every request and ACK too.")
@pcap_options
@offload_option
@click.pass_context
def broker(context: click.Context, /, log_format: str, log_level: str, **options: Any) -> int:
    """Run a broker, until Ctrl-C or SIGTERM.

    \b
    Example:
      pubsub-udp broker --listen 0.0.0.0:50003 --open --history 1 --pcap broker.pcap
      pubsub-udp broker --listen 127.0.0.1:50004 --name b1 --peer 127.0.0.1:50003
      pubsub-udp broker --listen 127.0.0.1:50004 --routing ring --peer 127.0.0.1:50003 --store b1
    """
    given = {
        name: value
        for name, value in options.items()
        if context.get_parameter_source(name) != ParameterSource.DEFAULT
    }
    if log_level == "debug":
        given["verbose"] = True
    with broker_log(log_format, log_level) as output:
        running = StandaloneBroker(**given)
        if running.is_verbose:
            log.setLevel(logging.DEBUG)
        serve, reload_keys = partial(_serve, running, output), partial(_reload_keys, running)
        return trio.run(until_signal, serve, lambda: exits.DONE, reload_keys)
