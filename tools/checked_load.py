"""A publisher sends a steady stream of numbered messages, and subscribers check every one."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Final, NoReturn

import click
import trio

import pubsub_udp
from tools.broker_processes import PATIENCE

TOPIC: Final = "proof/numbers"
BURST: Final = 25
BURST_INTERVAL: Final = 0.005


def payload_of(number: int) -> bytes:
    """Return a message's payload. Every hundredth takes several datagrams."""
    return number.to_bytes(8) * (500 if number % 100 == 0 else 1 + number % 32)


def fail(who: str, what: object) -> NoReturn:
    raise click.ClickException(f"the {who} subscriber: {what}")


class Progress:
    def __init__(self) -> None:
        self.count = 0
        self.longest_pause = 0.0
        self._at = trio.current_time()

    def reach(self, count: int) -> None:
        now = trio.current_time()
        self.count, self.longest_pause, self._at = count, max(self.longest_pause, now - self._at), now


class Load:
    def __init__(self) -> None:
        self.published = 0
        self.publishing = trio.CancelScope()
        self.progress = {who: Progress() for who in ("publisher", "plain", "durable")}

    async def await_flow(self) -> None:
        """Wait until a message that is published from now on has been confirmed and delivered."""
        await self.await_count(self.published + 1)

    async def await_count(self, count: int) -> None:
        with trio.move_on_after(PATIENCE):
            while any(each.count < count for each in self.progress.values()):
                await trio.sleep(0.01)
            return
        reached = ", ".join(f"{who} {each.count:,}" for who, each in self.progress.items())
        raise click.ClickException(f"stuck before message {count:,}: {reached}")

    def take_pause(self) -> float:
        """Return the longest time without a confirmation or a message, for anybody, since the last call."""
        pause = max(each.longest_pause for each in self.progress.values())
        for each in self.progress.values():
            each.longest_pause = 0.0
        return pause

    async def publish(self, client: pubsub_udp.Client) -> None:
        with self.publishing:
            while True:
                for _ in range(BURST):
                    await client.publish(TOPIC, payload_of(self.published + 1))
                    self.published += 1
                await trio.sleep(BURST_INTERVAL)

    async def note_confirmations(self, client: pubsub_udp.Client) -> None:
        """Track confirmations beside `publish`, so that a crash finds many messages under way."""
        while True:
            count = self.published
            await client.flush()
            self.progress["publisher"].reach(count)
            await trio.sleep(BURST_INTERVAL)


async def check(who: str, subscription: pubsub_udp.Subscription, progress: Progress, last: int = -1) -> None:
    async for message in subscription:
        if message.payload != payload_of(progress.count + 1):
            fail(who, f"expected message {progress.count + 1:,}, got {int.from_bytes(message.payload[:8]):,}")
        progress.reach(progress.count + 1)
        if progress.count == last:
            return


@asynccontextmanager
async def checked_load(address: str) -> AsyncIterator[Load]:
    """A third subscriber stays away until the end, so it gets only what the brokers have really kept."""
    connect = partial(pubsub_udp.connect, address, timeout=PATIENCE)
    subscribe_absent = {"durable": "absent", "on_gap": partial(fail, "absent")}
    async with connect() as client:
        await client.subscribe("proof/#", **subscribe_absent)
    load = Load()
    try:
        async with connect() as publisher, connect() as plain, connect() as durable:
            async with trio.open_nursery() as nursery:
                for who, client, name in (("plain", plain, None), ("durable", durable, "present")):
                    subscription = await client.subscribe(TOPIC, durable=name, on_gap=partial(fail, who))
                    nursery.start_soon(check, who, subscription, load.progress[who])
                nursery.start_soon(load.publish, publisher)
                nursery.start_soon(load.note_confirmations, publisher)
                await load.await_flow()
                yield load
                load.publishing.cancel()
                await trio.sleep(BURST_INTERVAL)
                await load.await_count(load.published)
                nursery.cancel_scope.cancel()
            subscription = await publisher.subscribe("proof/#", **subscribe_absent)
            progress = Progress()
            with trio.move_on_after(PATIENCE):
                await check("absent", subscription, progress, load.published)
            if progress.count < load.published:
                fail("absent", f"got {progress.count:,} of {load.published:,} messages")
    except* click.ClickException as failures:
        raise failures.exceptions[0] from None
