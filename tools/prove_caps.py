"""Take a real broker on loopback past each counted limit, under caps on its memory and CPU time.

It fails unless the limit is met exactly and counted, the answer beyond it is quick and clear, and a healthy
client works afterwards. Without SETTINGS it tries all.
"""

import os
import resource
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic
from typing import Final

import click
import trio

import pubsub_udp
from pubsub_udp.broker.limits import LIMITS
from pubsub_udp.broker.settings import BrokerSettings
from tools.broker_processes import (
    MIB,
    PATIENCE,
    BrokerProcess,
    broker_with,
    clean_up_on_signals,
    memory_of,
    require,
)
from tools.caps.raw_clients import RawClientPool
from tools.caps.trials import TRIALS, Environment

QUICK: Final = 5.0  # seconds; half of what a client waits by default


@click.command(help=__doc__)
@click.argument("settings", nargs=-1, type=click.Choice(list(LIMITS)), metavar="[SETTINGS]...")
@click.option("--value", type=click.IntRange(1), help="Set the limit to this, instead of its default.")
def main(settings: tuple[str, ...], value: int | None) -> None:
    clean_up_on_signals()
    # Without this, each thread of the broker reserves 64 MiB of address space that it never uses.
    os.environ["MALLOC_ARENA_MAX"] = "1"
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    failed = [setting for setting in settings or LIMITS if not _holds(setting, value)]
    require(not failed, f"failed: {', '.join(failed)}")


def _holds(setting: str, value: int | None) -> bool:
    trial, limit = TRIALS[setting], value or int(getattr(BrokerSettings(), setting))
    config = f"{setting} = {value}" if value else ""
    click.echo(f"{setting} = {limit:,}, within {trial.memory:,} MiB and {trial.cpu} s of CPU")
    with broker_with(config, has_store=setting == "max_durable") as broker:
        resource.prlimit(broker.process.pid, resource.RLIMIT_AS, (trial.memory * MIB,) * 2)
        resource.prlimit(broker.process.pid, resource.RLIMIT_CPU, (trial.cpu,) * 2)
        try:
            trio.run(_prove, broker, setting, limit)
        except Exception as error:  # The other limits are still worth trying.
            said = broker.log.read_text().splitlines()[-1]
            click.echo(
                f"  FAILED: {error!r}. The broker's status is {broker.process.poll()}; it said: {said}"
            )
            return False
    return True


async def _prove(broker: BrokerProcess, setting: str, limit: int) -> None:
    trial, pid = TRIALS[setting], broker.process.pid
    with trio.fail_after(5 * trial.cpu):  # The tool needs CPU too, and the cores may be shared.
        await _echo(broker.address)
        async with RawClientPool.open(broker.address) as pool, AsyncExitStack() as stack:
            start = monotonic()
            result = await trial.run(Environment(broker.address, pool, stack), limit)
            used = f"{monotonic() - start:.1f} s, {_cpu_of(pid):.1f} s of CPU, peak {memory_of(pid):,.0f} MiB"
            click.echo(f"  {used}. Answered in {1000 * result.wait:,.0f} ms: {result.told}")
            start = monotonic()
            met = await _counters(broker)
            took = monotonic() - start
            click.echo(
                f"  counted {met} by the status, in {took:.1f} s; the peak is then {memory_of(pid):,.0f} MiB"
            )
            echo = await _echo(broker.address)
            click.echo(f"  a new client connects, subscribes and gets its message in {1000 * echo:,.0f} ms")
    require(list(met) == [setting], "this limit, and no other, should have been counted")
    require(result.met in (None, met[setting]), f"the counter should be {result.met}")
    require((trial.clue or setting) in result.told, "the client was not told why")
    require(result.wait < QUICK, "the answer was slow")
    require(echo < QUICK, "the healthy client was kept waiting")


def _cpu_of(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def _echo(address: str) -> float:
    start = monotonic()
    async with pubsub_udp.connect(address) as client:
        subscription = await client.subscribe("healthy")
        await client.publish("healthy", b"well")
        require((await anext(subscription)).payload == b"well", "the healthy client got another message")
        return monotonic() - start


async def _counters(broker: BrokerProcess) -> dict[str, int]:
    """Return the counters that are not 0."""
    async with pubsub_udp.connect(broker.address, timeout=PATIENCE, keepalive=60) as client:
        rows = (await client.status())["limits"]
    return {setting: row["met"] for setting, row in rows.items() if row["met"]}


if __name__ == "__main__":
    main()
