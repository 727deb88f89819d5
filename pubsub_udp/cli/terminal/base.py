"""Both terminals show a request's ACK and outcome in this way, and share these command words."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import ClassVar, Final

import trio

from pubsub_udp.cli.terminal.words import Word
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.errors import InvalidArgument, NoSuchTopic, PubSubError
from pubsub_udp.runtime.trio.client import Client
from pubsub_udp.wire import classic

LATE_ACK_WAIT: Final = 0.3  # The outcome can come first, if the datagram with the ACK was lost.

Show = Callable[[str], Awaitable[None]]


class Quit(Exception):
    pass


class Terminal(ABC):
    title: ClassVar[str]

    def __init__(
        self, client: Client, acks: deque[Acknowledgement], show: Show, nursery: trio.Nursery
    ) -> None:
        self.own_topics: dict[str, None] = {}  # those that have been used here
        self.words = [
            *self._own_words(),
            Word("TOPICS", (), "list the broker's topics", self._topics),
            Word("STATS", (), "show counts and the round trip", self._stats),
            Word("HELP", (), "show this", self._help),
            Word("QUIT", (), "leave; so does Ctrl-D", self._quit),
        ]
        self._client = client
        self._acks = acks
        self._show = show
        self._nursery = nursery

    @abstractmethod
    def _own_words(self) -> list[Word]: ...

    @abstractmethod
    def _counts(self) -> dict[str, int]: ...

    async def known_topics(self) -> list[str]:
        """Return topics for completion, which must be quick and cannot fail."""
        with trio.move_on_after(1), suppress(PubSubError):
            return sorted({*self.own_topics, *await self._client.topics()})
        return sorted(self.own_topics)

    async def _request(self, kind: str, request: Awaitable[bytes | list[str]]) -> None:
        """Show the request's ACK, and then its outcome: one of the classic dialect's texts, or lines."""
        self._acks.clear()
        try:
            outcome = await request
        except InvalidArgument:
            raise  # Nothing was sent.
        except PubSubError as error:
            outcome = classic.NO_SUCH_TOPIC if isinstance(error, NoSuchTopic) else [f"Failed: {error}"]
        with trio.move_on_after(LATE_ACK_WAIT):
            while not any(ack.kind == kind for ack in self._acks):
                await trio.sleep(0.005)
        acks = [ack for ack in self._acks if ack.kind == kind]
        for ack in acks[-1:]:
            await self._show(
                f"  ACK of {kind}: sequence {ack.sequence}, round trip {ack.round_trip * 1000:.2f} ms"
            )
        if not acks:
            await self._show(f"  No ACK of {kind} came.")
        for line in [outcome.decode()] if isinstance(outcome, bytes) else outcome:
            await self._show(f"  {line}")

    async def _topics(self) -> None:
        async def listing() -> list[str]:
            return await self._client.topics() or ["There are no topics."]

        try:
            await self._request("COMMAND", listing())
        except InvalidArgument:
            await self._show("  The classic dialect cannot list the broker's topics. Used here:")
            for name in sorted(self.own_topics) or ["none"]:
                await self._show(f"  {name}")

    async def _stats(self) -> None:
        figures = self._client.statistics()
        rows = {"name": self._client.name, **self._counts(), **figures}
        rows["connected"] = "yes" if figures["connected"] else "no"
        for name, value in rows.items():
            if value is not None:
                await self._show(f"  {name.replace('_', ' '):<20}{value}")

    async def _help(self) -> None:
        for word in self.words:
            await self._show(f"  {word.usage:<24}{word.meaning}")
        await self._show("  Any case and any start of a word will do. A bare word asks for the rest.")
        await self._show('  Tab completes words and topics. Quotes keep a "topic with spaces" together.')

    async def _quit(self) -> None:
        raise Quit
