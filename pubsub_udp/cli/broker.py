"""`pubsub-udp broker`"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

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

OPEN_FILES_IF_UNLIMITED: Final = 10_240  # macOS has no hard limit, but may refuse more than this.


async def _serve(running: StandaloneBroker, output: BrokerLog) -> None:
    async with running:
        running.report_dropped_log_lines(output.dropped_lines)
        output.announce_ready(running.address, running.metrics_address, _mqtt_urls(running))
        log.info("%s", LoggedEvent("the broker has started", "started"))
        try:
            await trio.sleep_forever()
        finally:
            log.info("%s", LoggedEvent("the broker is stopping", "stopping"))
            if malformed := running.malformed_datagrams:
                log.warning("dropped %d malformed datagram(s)", malformed)


def _mqtt_urls(running: StandaloneBroker) -> list[str]:
    addresses = {"mqtt": running.mqtt_address, "ws": running.mqtt_ws_address}
    secure = "s" if running.has_certificate else ""
    return [f"{scheme}{secure}://{address}" for scheme, address in addresses.items() if address]


def _reload_files(running: StandaloneBroker) -> None:
    if running.has_keys:
        _reload("keys", running.reload_keys)
    if running.has_certificate:
        _reload("certificate", running.reload_certificate)
    if not (running.has_keys or running.has_certificate):
        log.warning("ignored SIGHUP, since there is no --key-file to reload; SIGTERM stops the broker")


def _reload(what: str, reload: Callable[[], None]) -> None:
    try:
        reload()
        log.info("%s", LoggedEvent(f"reloaded the {what}", f"{what} reloaded"))
    except PubSubError as error:
        log.error("%s", LoggedEvent(f"kept the old {what}: {error}", "reload failed"))


def _raise_open_file_limit() -> None:
    """Raise the soft limit, which is often 1,024, because each MQTT client needs a file descriptor."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES_IF_UNLIMITED if hard == resource.RLIM_INFINITY else hard
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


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
@click.option("--mqtt", metavar="HOST:PORT", help="Serve MQTT there.  [default port: 1883, or 8883 with TLS]")
@click.option(
    "--mqtt-ws",
    metavar="HOST:PORT",
    help="Serve MQTT over WebSocket there, on any path.  [default port: 8083, or 8084 with TLS]",
)
@click.option(
    "--tls-cert",
    metavar="FILE",
    type=click.Path(),
    help="A PEM certificate chain, with which both MQTT listeners use TLS. SIGHUP reloads it.",
)
@click.option("--tls-key", metavar="FILE", type=click.Path(), help="The certificate's private key.")
@click.option(
    "--mqtt-origin",
    "mqtt_origins",
    metavar="ORIGIN",
    multiple=True,
    help="A site whose pages may use --mqtt-ws, such as http://localhost:8000, or * for any. Repeatable.",
)
@click.option(
    "--mqtt-plain-passwords", is_flag=True, help="Allow MQTT passwords without TLS beyond loopback."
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
      pubsub-udp broker --mqtt 127.0.0.1:1883 --mqtt-ws 127.0.0.1:8083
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
        if running.has_mqtt:
            _raise_open_file_limit()
        serve, reload_files = partial(_serve, running, output), partial(_reload_files, running)
        return trio.run(until_signal, serve, lambda: exits.DONE, reload_files)
