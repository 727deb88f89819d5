"""Kill real brokers under load, and check that every message arrives once, in order, with no gap.

One publisher sends throughout. A plain and a durable subscriber read along, and another durable one reads
everything at the end. The exit status is 1 if any is wrong, or if a ring pauses for longer than --max-pause.
"""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from random import Random

import click
import trio
from trio.to_thread import run_sync

import pubsub_udp
from tools.broker_processes import BrokerProcess, await_whole, clean_up_on_signals, lone_broker, ring
from tools.checked_load import TOPIC, checked_load

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
VERDICT = "messages confirmed, and each delivered once and in order to all three subscribers"


async def crash_store(broker: BrokerProcess, kills: int, random: Random) -> str:
    early_kills = 0
    async with checked_load(broker.address) as load:
        for _ in range(kills):
            await trio.sleep(random.uniform(0, 0.4))
            broker.kill()
            broker.start()
            if random.random() < 0.2:  # again, while it reads its store or its clients return
                await trio.sleep(random.uniform(0.1, 0.8))
                broker.kill()
                broker.start()
                early_kills += 1
            await load.await_flow()
    return f"{kills} kills under load, and {early_kills} more during a restart: {load.published:,} {VERDICT}"


def owner_among(members: list[BrokerProcess]) -> BrokerProcess:
    (owner,) = (member for member in members if TOPIC in member.status()["ring"]["owned"])
    return owner


async def crash_ring(members: list[BrokerProcess], how: str, random: Random) -> tuple[list[float], int]:
    """Crash a ring's members, and return three pauses and the message count.

    The pauses follow the owner's end, its successor's end, and the return of both.
    """
    living, pauses = list(members), []
    # The clients are given only the first victim's address, so they have to learn the others.
    async with pubsub_udp.connect(members[0].address) as client:
        await client.create_topic(TOPIC)
    victim = await run_sync(owner_among, living)
    async with checked_load(victim.address) as load:

        async def note_pause() -> None:
            await load.await_flow()
            await run_sync(await_whole, living)
            await load.await_flow()
            pauses.append(load.take_pause())

        for _ in ("owner", "heir"):
            await trio.sleep(random.uniform(0.2, 1))
            load.take_pause()
            victim.process.send_signal(SIGNALS[how])
            living.remove(victim)
            await note_pause()
            victim = await run_sync(owner_among, living)
        for member in [each for each in members if each not in living]:
            if how == "stop":
                member.process.send_signal(signal.SIGCONT)
            else:
                member.kill()
                member.start()
            living.append(member)
        await note_pause()
    return pauses, load.published


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A broker's traceback fails the proof, even if its clients got over it."""
    with tempfile.TemporaryDirectory(prefix="proof-") as folder:
        try:
            yield Path(folder)
        finally:
            for log in Path(folder).glob("*.log"):
                if "Traceback" in (said := log.read_text()):
                    raise click.ClickException(f"{log.stem} crashed by itself:\n{said}")


@click.group(help=__doc__)
def main() -> None:
    clean_up_on_signals()


@main.command()
@click.option("--kills", type=click.IntRange(1), default=100, show_default=True)
def store(kills: int) -> None:
    """kill -9 of one storing broker, at random moments."""
    with scratch_folder() as folder, lone_broker(folder) as broker:
        click.echo(trio.run(crash_store, broker, kills, Random()))


@main.command("ring")
@click.option("--signal", "hows", type=click.Choice(list(SIGNALS)), multiple=True, default=list(SIGNALS))
@click.option(
    "--keep", "keeps", type=click.Choice(["memory", "store"]), multiple=True, default=["memory", "store"]
)
@click.option("--runs", type=click.IntRange(1), default=1, show_default=True)
@click.option("--max-pause", type=float, metavar="SECONDS", default=3.0, show_default=True)
def ring_of_five(hows: list[str], keeps: list[str], runs: int, max_pause: float) -> None:
    """In a ring of five: the end of a topic's owner, then of its heir, and then the return of both.

    `stop` is SIGSTOP. The port stays open, so as with a dead host only silence tells of it.
    """
    longest = 0.0
    for how, keep, _ in product(hows, keeps, range(runs)):
        with scratch_folder() as folder, ring(5, folder, keep == "store") as members:
            pauses, count = trio.run(crash_ring, members, how, Random())
        owner, heir, back = (f"{pause:.2f} s" for pause in pauses)
        click.echo(
            f"{how}, {keep}: pauses of {owner} (owner), {heir} (heir), {back} (return); {count:,} {VERDICT}"
        )
        longest = max(longest, *pauses)
    if longest > max_pause:
        raise click.ClickException(f"a pause of {longest:.2f} s is over {max_pause:g} s")


if __name__ == "__main__":
    main()
