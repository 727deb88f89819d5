"""The interactive subscriber has these commands, and prints the messages that arrive between them."""

from contextlib import suppress
from functools import cached_property

from pubsub_udp.cli.terminal.base import Terminal
from pubsub_udp.cli.terminal.words import Word
from pubsub_udp.client.message import Gap
from pubsub_udp.errors import PubSubError
from pubsub_udp.runtime.trio.subscription import Subscription
from pubsub_udp.wire import classic


class SubscriberTerminal(Terminal):
    title = "subscriber"
    _received = 0
    _missed = 0

    @cached_property
    def _subscriptions(self) -> dict[str, Subscription]:
        return {}

    def _own_words(self) -> list[Word]:
        return [
            Word("SUBSCRIBE", ("Topic",), "get a topic's messages; + and # are wildcards", self._subscribe),
            Word("UNSUBSCRIBE", ("Topic",), "stop getting them", self._unsubscribe),
        ]

    def _counts(self) -> dict[str, int]:
        return {"subscriptions": len(self._subscriptions), "received": self._received, "missed": self._missed}

    async def _subscribe(self, pattern: str) -> None:
        async def subscribe() -> bytes:
            self._subscriptions[pattern] = await self._client.subscribe(pattern, on_gap=self._on_gap)
            self.own_topics[pattern] = None
            return classic.SUBSCRIBED

        if pattern in self._subscriptions:
            await self._show(f"  Already subscribed to {pattern}.")
            return
        await self._request("SUBSCRIPTION", subscribe())
        if {"where", "--where"} & set(pattern.split()):
            await self._show("  All of that is the topic's name. For a filter, use `pubsub-udp sub --where`.")
        if pattern in self._subscriptions:
            self._nursery.start_soon(self._print_messages, self._subscriptions[pattern])

    async def _unsubscribe(self, pattern: str) -> None:
        async def unsubscribe() -> bytes:
            del self.own_topics[pattern]
            await self._subscriptions.pop(pattern).aclose()
            return classic.UNSUBSCRIBED

        if pattern in self._subscriptions:
            await self._request("UNSUBSCRIPTION", unsubscribe())
        else:
            await self._show(f"  Not subscribed to {pattern}.")

    async def _print_messages(self, subscription: Subscription) -> None:
        with suppress(PubSubError):  # A client that has stopped ends the whole terminal, with its reason.
            async for message in subscription:
                self._received += 1
                await self._show(f"[{message.topic}] {message.payload.decode(errors='backslashreplace')}")

    def _on_gap(self, gap: Gap) -> None:
        self._missed += gap.count or 0
        self._nursery.start_soon(self._show, f"Gap: {gap}")
