"""Follow a real broker's rotating capture, with an outage each minute and one `kill -9` of the analysis.

It fails unless each outage is told within 15 s of its end, and the totals equal a batch run's. It prints the
memory of the analysis each minute, Java and Spark's workers included.
"""

import json
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import trio

import pubsub_udp
from pubsub_udp.runtime.trio.relay import open_relay
from pubsub_udp.sim.faults import Faults
from tests.analysis.without_spark import report_of
from tools.benchmark_analysis import memory_gib
from tools.broker_processes import ANY_PORT, PATIENCE, clean_up_on_signals, lone_broker, require

RATE, SIZE = 300, 100
LINK = Faults(delay=0.01, loss=0.003)
OUTAGE = (30, 34)  # seconds of each minute
COUNTS = {
    "links": ("connection", "src", "sent", "lost", "retransmitted", "repaired", "bytes"),
    "topics": ("name", "published", "delivered", "undelivered"),
    "subscribers": ("client", "delivered", "undelivered"),
}


class Analysis:
    def __init__(self, folder: Path) -> None:
        self._folder, self._output = folder, folder / "output"
        self.start()

    def start(self) -> None:
        options = ["--follow", self._folder / "captures", "--checkpoint", self._folder / "state", "--json"]
        with self._output.open("ab") as output:
            command = [sys.executable, "-m", "pubsub_udp", "analyze", *options]
            self.process = subprocess.Popen(command, stdout=output)

    def lines(self) -> list[dict]:
        return [json.loads(line) for line in self._output.read_text().rpartition("\n")[0].splitlines()]


@click.command(help=__doc__)
@click.option("--minutes", type=click.IntRange(2), default=10, show_default=True)
def main(minutes: int) -> None:
    clean_up_on_signals()
    with tempfile.TemporaryDirectory() as name:
        (captures := Path(name, "captures")).mkdir()
        analysis = Analysis(Path(name))
        try:
            with lone_broker(
                Path(name), False, [f"--pcap={captures}/run.pcap", "--pcap-seconds=5"]
            ) as broker:
                waits = trio.run(_exchange, broker.address, analysis, minutes)
            analysis.process.send_signal(signal.SIGTERM)
            analysis.process.wait(PATIENCE)
        finally:
            analysis.process.kill()
        reports = analysis.lines()[-1], report_of(captures)
        sizes = [
            sum(each.stat().st_size for each in Path(name, part).rglob("*")) / 1e6
            for part in ("state", "captures")
        ]
    live, batch = (
        {key: [[row[n] for n in names] for row in each[key]] for key, names in COUNTS.items()}
        for each in reports
    )
    click.echo(
        f"The state takes {sizes[0]:.0f} MB, for {sizes[1]:.0f} MB in {len(reports[1]['files'])} files."
    )
    click.echo(f"Topics, live and in the batch run: {live['topics']} and {batch['topics']}")
    click.echo(f"Verdicts, live and in the batch run: {[len(each['verdicts']) for each in reports]}")
    click.echo(f"The outages were told at most {max(waits, default=0):.1f} s after their ends.")
    require(live == batch, "the totals differ")
    require(len(waits) == minutes and max(waits) <= 15, "an outage was told late, or never")


async def _exchange(broker: str, analysis: Analysis, minutes: int) -> list[float]:
    """Return the seconds from each outage's end to the first verdict on it."""
    waits = []

    async def receive(subscription: pubsub_udp.Subscription) -> None:
        async for _ in subscription:
            pass

    async def disturb() -> None:
        for minute in range(minutes):
            for second, faults in zip(OUTAGE, (replace(LINK, loss=1), LINK), strict=True):
                await trio.sleep_until(start + 60 * minute + second)
                relay.to_target.faults = relay.to_clients.faults = faults
            ended_ns = time.time_ns()
            with trio.move_on_after(20):
                while not any(
                    each["cause"] == "outage" and each["end_ns"] > ended_ns - 4e9 for each in analysis.lines()
                ):
                    await trio.sleep(0.2)
                waits.append((time.time_ns() - ended_ns) / 1e9)
            click.echo(f"minute {minute + 1}: {memory_gib(analysis.process.pid):.2f} GiB")
            if minute == 0:
                analysis.process.kill()
                analysis.process.wait()
                analysis.start()

    async with (
        open_relay(ANY_PORT, broker, LINK) as relay,
        pubsub_udp.connect(relay.address, name="far", timeout=PATIENCE) as far,
        pubsub_udp.connect(broker, name="near", timeout=PATIENCE) as near,
        pubsub_udp.connect(broker, name="sensor", timeout=PATIENCE) as publisher,
        trio.open_nursery() as nursery,
    ):
        for subscriber in (far, near):
            nursery.start_soon(receive, await subscriber.subscribe("stock"))
        start = trio.current_time()
        nursery.start_soon(disturb)
        for number in range(60 * minutes * RATE):
            await trio.sleep_until(start + number / RATE)
            await publisher.publish("stock", bytes(SIZE))
        await trio.sleep(1)
        nursery.cancel_scope.cancel()
    return waits


if __name__ == "__main__":
    main()
