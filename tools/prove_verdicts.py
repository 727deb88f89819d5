"""Score the verdicts of `analyze` against known incidents. Exit with 1 if they fall short."""

import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import trio

import pubsub_udp
from pubsub_udp.runtime.trio.relay import open_relay
from pubsub_udp.sim.faults import Faults
from tests.analysis.staged import CAUSES, judge, random_capture
from tests.analysis.without_spark import report_of
from tools.broker_processes import ANY_PORT, PATIENCE, clean_up_on_signals, lone_broker, require

RATE, SIZE, SECONDS, START = 100, 500, 14, 4
LINK = Faults(delay=0.01)
NARROW = {"bandwidth": 0.75 * 8 * RATE * (SIZE + 50), "queue_time": 5}
CUT = {"loss": 1}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--first", default=0)
@click.option("--count", default=1000)
def simulated(first: int, count: int) -> None:
    """A seed picks the brokers, the traffic, and up to two incidents. The captures are the brokers'."""
    said: Counter[tuple[str, str | None]] = Counter()
    innocent = further = 0
    with ProcessPoolExecutor() as pool:
        for seed, (title, judgement) in enumerate(pool.map(_try_seed, range(first, first + count)), first):
            said.update((incident.cause, cause) for incident, cause in judgement.said)
            said.update(("none", verdict["cause"]) for verdict in judgement.innocent)
            innocent, further = innocent + bool(judgement.innocent), further + bool(judgement.further)
            for incident in judgement.missed:
                click.echo(f"seed {seed}, {title}: missed {incident.title}")
            for verdict in judgement.innocent:
                click.echo(f"seed {seed}, {title}: wrongly said {verdict['text']}")
    click.echo(f"| truth | {' | '.join(CAUSES)} | nothing |\n|{'---|' * (len(CAUSES) + 2)}")
    for truth in (*CAUSES, "none"):
        click.echo(f"| {truth} | {' | '.join(str(said[truth, cause]) for cause in (*CAUSES, None))} |")
    right = sum(said[cause, cause] for cause in CAUSES)
    incidents = sum(number for (truth, _), number in said.items() if truth != "none")
    click.echo(
        f"{right:,} of {incidents:,} incidents have the right cause and party ({right / incidents:.1%})."
    )
    click.echo(
        f"Of {count:,} captures, {innocent} name an innocent party,"
        f" and {further} give a guilty one a further verdict."
    )
    require(
        right >= 0.95 * incidents and innocent < 0.01 * count, "the verdicts miss 95% right, or 1% innocent"
    )


def _try_seed(seed: int) -> tuple:
    capture = random_capture(seed)
    with tempfile.TemporaryDirectory() as folder:
        return capture.title, judge(capture, report_of(*capture.files(Path(folder)))["verdicts"])


class Incident(NamedTuple):
    """The changes are to the relay of the client that the one right verdict names."""

    verdict: tuple[str, str | None, str | None] | None
    seconds: float = 4
    upwards: dict = {}  # noqa: RUF012
    downwards: dict = {}  # noqa: RUF012
    handler_seconds: float = 0
    overflow: str = "wait"


INCIDENTS = {
    "a narrow link from the publisher": Incident(("queue", "pub", "to broker"), 4, NARROW),
    "a narrow link to a subscriber": Incident(("queue", "sub", "to client"), 4, {}, NARROW),
    "a subscriber's link is out": Incident(("outage", "sub", "both"), 5, CUT, CUT),
    "the publisher's link is out": Incident(("outage", "pub", "both"), 5, CUT, CUT),
    "only the way to a subscriber is out": Incident(("outage", "sub", "to client"), 3, {}, CUT),
    "a subscriber is cut off to the end": Incident(("outage", "sub", "both"), 99, CUT, CUT),
    "a slow subscriber": Incident(("slow subscriber", "sub", None), handler_seconds=0.02),
    "a slow one that may drop": Incident(
        ("slow subscriber", "sub", None), handler_seconds=0.03, overflow="drop"
    ),
    "a subscriber that stops reading": Incident(("slow subscriber", "sub", None), handler_seconds=99),
    "the broker is frozen": Incident(("broker stall", None, None), 1.5),
    "the broker is frozen for longer": Incident(("broker stall", None, None), 5),
    "a distant subscriber": Incident(("distance", "sub", "both"), 99, {"delay": 0.15}, {"delay": 0.15}),
    "10% loss to a subscriber": Incident(("loss", "sub", "to client"), 6, {}, {"loss": 0.1}),
    "30% loss of ACKs": Incident(("loss", "sub", "to broker"), 6, {"loss": 0.3}),
    "nothing is wrong": Incident(None),
}


@main.command()
def processes() -> None:
    """A broker's process with `--pcap`, a publisher and two subscribers, each behind a relay of 10 ms."""
    clean_up_on_signals()
    with ProcessPoolExecutor(3) as pool:
        outcomes = list(pool.map(_try_incident, INCIDENTS))
    click.echo("\n".join(text for _, text in outcomes))
    require(all(is_right for is_right, _ in outcomes), "some verdicts are wrong")


def _try_incident(name: str) -> tuple[bool, str]:
    incident = INCIDENTS[name]
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder, "broker.pcap")
        config = Path(folder, "broker.toml")
        config.write_text("queue_bytes = 100_000" * (incident.overflow == "drop"))
        options = [f"--pcap={capture}", f"--config={config}"]
        with lone_broker(Path(folder), False, options) as broker:
            lacking = trio.run(_exchange, broker.address, broker.process.send_signal, incident)
        verdicts = report_of(capture)["verdicts"]
    said = [(each["cause"], each["client"], each["direction"]) for each in verdicts]
    is_right = said == [incident.verdict] * bool(incident.verdict)
    lines = [f"{'ok   ' if is_right else 'WRONG'} {name}; the subscriber had not taken {lacking:,} messages"]
    lines += [
        f"      {each['text']} {each['messages']:,} messages, {each['undelivered']:,} undelivered."
        for each in verdicts
    ]
    return is_right, "\n".join(lines)


async def _exchange(broker: str, signal_broker: Callable[[int], None], incident: Incident) -> int:
    """Return how many messages the subscriber's application lacks when the broker is killed."""
    cause, client, _ = incident.verdict or (None, None, None)
    taken: Counter[str] = Counter()

    def set_faults(is_on: bool) -> None:
        if cause == "broker stall":
            signal_broker(signal.SIGSTOP if is_on else signal.SIGCONT)
        elif client:
            relays[client].to_target.faults = replace(LINK, **incident.upwards) if is_on else LINK
            relays[client].to_clients.faults = replace(LINK, **incident.downwards) if is_on else LINK

    async def disturb() -> None:
        await trio.sleep(START)
        set_faults(True)
        await trio.sleep(incident.seconds)
        set_faults(False)

    async def receive(name: str, subscription: pubsub_udp.Subscription) -> None:
        async for _ in subscription:
            taken[name] += 1
            await trio.sleep(incident.handler_seconds * (name == client))

    with suppress(pubsub_udp.PubSubError), trio.CancelScope() as scope:
        async with AsyncExitStack() as stack:
            names = ("pub", "sub", "other")
            relays = {
                name: await stack.enter_async_context(open_relay(ANY_PORT, broker, LINK)) for name in names
            }
            set_faults(cause == "distance")
            clients = {
                name: await stack.enter_async_context(
                    pubsub_udp.connect(relay.address, name=name, timeout=PATIENCE)
                )
                for name, relay in relays.items()
            }
            nursery = await stack.enter_async_context(trio.open_nursery())
            for name in names[1:]:
                nursery.start_soon(
                    receive, name, await clients[name].subscribe("stock", overflow=incident.overflow)
                )
            nursery.start_soon(disturb)
            start = trio.current_time()
            for number in range(SECONDS * RATE):
                await trio.sleep_until(start + number / RATE)
                await clients["pub"].publish("stock", bytes(SIZE))
            await trio.sleep(0.5)
            signal_broker(signal.SIGKILL)
            scope.cancel()
    return SECONDS * RATE - taken["sub"]


if __name__ == "__main__":
    main()
