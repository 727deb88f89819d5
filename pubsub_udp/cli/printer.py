"""Print a subscription's messages until a count or a time is reached, and tell of its gaps."""

import math
from collections.abc import Callable
from contextlib import suppress

import trio

from pubsub_udp.cli import exits
from pubsub_udp.cli.running import say
from pubsub_udp.cli.stdio import Output
from pubsub_udp.client.message import Gap, Message
from pubsub_udp.errors import PubSubError
from pubsub_udp.runtime.trio.lifetime import in_background
from pubsub_udp.runtime.trio.subscription import Subscription

Render = Callable[[Message], bytes]


class Printer:
    def __init__(self, output: Output, render: Render, count: int | None) -> None:
        self.printed = 0
        self._output = output
        self._render = render
        self._count = count or math.inf
        self._missed_any = False
        self._timed_out = False

    def on_gap(self, gap: Gap) -> None:
        self._missed_any |= gap.count != 0
        say(str(gap))

    def exit_status(self) -> int:
        return exits.MISSED if self._missed_any else exits.DONE

    def status_when_stopped(self) -> int:
        if self._output.was_cut:
            say("stopped in the middle of writing a message")
            return exits.MISSED
        return self.exit_status()

    def check_count(self, wait: float | None, what: str) -> None:
        if self._timed_out and self._count < math.inf:
            raise PubSubError(f"only {self.printed:,} of {self._count:,} {what} came within {wait:g} s")

    async def print_all(self, subscription: Subscription, wait: float | None) -> None:
        """Print messages until the count or the time is reached. The end of the wait never cuts one short."""
        deadline = trio.current_time() + (math.inf if wait is None else wait)

        async def stop_when_unread() -> None:
            await self._output.reader_gone()
            scope.cancel()

        with trio.CancelScope() as scope, suppress(BrokenPipeError, ConnectionResetError):
            async with in_background(stop_when_unread):
                while self.printed < self._count:
                    with trio.move_on_at(deadline) as waiting:
                        first = await anext(subscription)
                    if waiting.cancelled_caught:
                        self._timed_out = True
                        return
                    parts = self._gather(first, subscription)
                    await self._output.write(b"".join(parts))
                    self.printed += len(parts)
                return
        # Nobody reads the output, so the messages that were taken are not consumed.
        subscription._close_nowait()

    def _gather(self, first: Message, subscription: Subscription) -> list[bytes]:
        """Collect enough of what has arrived for one write."""
        parts = [self._render(first)]
        size = len(parts[0])
        with suppress(trio.WouldBlock):
            while size < self._output.chunk_size and self.printed + len(parts) < self._count:
                parts.append(self._render(subscription._read_ahead()))
                size += len(parts[-1]) or 1
        return parts
