"""Several verbs share these options. Their names are the keywords of `connect` and `Broker`."""

import math
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from pubsub_udp.errors import PubSubError
from pubsub_udp.runtime.addresses import BROKER_VARIABLE, DEFAULT_ADDRESS
from pubsub_udp.transport.link_options import DEFAULT_KEEPALIVE, LINKS, REPAIR_MODES
from pubsub_udp.wire.control import MAX_HISTORY
from pubsub_udp.wire.header import MAX_DATAGRAM, MAX_NICE, MIN_DATAGRAM_LIMIT, MIN_NICE

Verb = TypeVar("Verb", bound=Callable[..., Any])


class Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):  # NaN passes every comparison that a range makes.
            self.fail("nan is not a number.", param, ctx)
        return number


POSITIVE = Number(0, min_open=True)
HISTORY = click.IntRange(0, MAX_HISTORY)
COMPLETION_TIMEOUT = 0.3
KEY_VARIABLE = "PUBSUB_UDP_KEY_FILE"


def complete_topic(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    """Ask the broker for topics on the shell's Tab key, and give up quickly."""
    from pubsub_udp import blocking

    try:
        key_file = context.params.get("key_file") or os.environ.get(KEY_VARIABLE) or None
        with blocking.connect(
            context.params.get("broker"), key_file=key_file, timeout=COMPLETION_TIMEOUT
        ) as client:
            # The shells' completion scripts put a name on the command line unquoted.
            return [name for name in client.topics() if name.startswith(start) and shlex.quote(name) == name]
    except PubSubError:
        return []


_PCAP_OPTIONS = (
    click.option(
        "--pcap",
        metavar="FILE",
        type=click.Path(dir_okay=False),
        help="Record this node's traffic, for `analyze`.",
    ),
    click.option(
        "--pcap-seconds",
        metavar="SECONDS",
        type=float,
        help="Start a new capture file after this long. Each has its time in its name.",
    ),
    click.option("--pcap-size", metavar="SIZE", help="Start a new capture file at this size, such as 100M."),
    click.option("--pcap-files", metavar="N", type=int, help="Keep only the newest N capture files."),
)
offload_option = click.option(
    "--no-offload",
    "offload",
    flag_value=False,
    default=True,
    help="Send and read datagrams one by one, so that tcpdump shows each as a frame.",
)
count_option = click.option(
    "-C", "--count", type=click.IntRange(1), metavar="COUNT", help="Stop after printing this many."
)
wait_option = click.option(
    "-W", "--wait", type=Number(0), metavar="SECONDS", help="Stop then; fail if -C was not reached."
)
overflow_option = click.option(
    "--overflow",
    type=click.Choice(["wait", "drop"]),
    default="wait",
    show_default=True,
    help="When a subscriber is too far behind: slow the publishers, or lose the oldest messages.",
)

_CLIENT_OPTIONS = (
    click.option(
        "-b",
        "--broker",
        metavar="HOST:PORT",
        multiple=True,
        callback=lambda context, option, value: list(value) or None,
        help=f"Repeat it to name fallbacks.  [default: ${BROKER_VARIABLE}, else {DEFAULT_ADDRESS}]",
    ),
    click.option(
        "--name", help="This client's name. It replaces another of that name.  [default: a unique one]"
    ),
    click.option("--bind", metavar="HOST:PORT", help="The local address to send from."),
    click.option(
        "--mtu",
        metavar="BYTES",
        type=click.IntRange(MIN_DATAGRAM_LIMIT, MAX_DATAGRAM),
        default=MAX_DATAGRAM,
        show_default=True,
        help="The largest datagram, without UDP and IP headers.",
    ),
    click.option(
        "--keepalive",
        metavar="SECONDS",
        type=POSITIVE,
        default=1.0,
        callback=lambda context, option, value: (
            DEFAULT_KEEPALIVE
            if context.get_parameter_source("keepalive") == ParameterSource.DEFAULT
            else value
        ),
        help="Between heartbeats.  [default: 1, or 60 on a metered link]",
    ),
    click.option(
        "--link",
        type=click.Choice(LINKS),
        default="default",
        help="With metered, spend the fewest bytes: rare heartbeats, a small handshake, slow retries.",
    ),
    click.option(
        "--repair",
        type=click.Choice(list(REPAIR_MODES)),
        help="Redundancy against loss, in both directions.  [default: the broker's, which is auto]",
    ),
    click.option(
        "--timeout",
        metavar="SECONDS",
        type=POSITIVE,
        default=10.0,
        show_default=True,
        help="For the first contact, a request, and a wait for confirmation that makes no progress.",
    ),
    click.option(
        "--nice",
        metavar="N",
        type=click.IntRange(MIN_NICE, MAX_NICE),
        default=0,
        help="On a full link, the traffic of a client with a lower value goes first.",
    ),
    click.option("--will-topic", metavar="TOPIC", help="Where the broker publishes if this client dies."),
    click.option(
        "--will-payload",
        metavar="MESSAGE",
        callback=lambda context, option, value: None if value is None else os.fsencode(value),
        help="What it publishes there.",
    ),
    click.option(
        "--key-file",
        metavar="FILE",
        type=click.Path(),
        envvar=KEY_VARIABLE,
        help=f"From `keygen`.  [default: ${KEY_VARIABLE}]",
    ),
    click.option("--classic", is_flag=True, help="Speak the classic dialect."),
    *_PCAP_OPTIONS,
    offload_option,
)


def client_options(verb: Verb) -> Verb:
    return _with_options(verb, _CLIENT_OPTIONS)


def pcap_options(verb: Verb) -> Verb:
    return _with_options(verb, _PCAP_OPTIONS)


def _with_options(verb: Verb, options: Sequence[Callable[[Verb], Verb]]) -> Verb:
    for option in reversed(options):
        verb = option(verb)
    return verb
