"""`pubsub-udp sub`"""

import base64
import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click
import trio

from pubsub_udp.cli import exits
from pubsub_udp.cli.options import HISTORY, Number, client_options, complete_topic
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import Output
from pubsub_udp.cli.text import printable
from pubsub_udp.client.message import Gap, Message
from pubsub_udp.errors import PubSubError
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_classic_topic, check_pattern
from pubsub_udp.runtime.connect import connect
from pubsub_udp.runtime.lifetime import in_background
from pubsub_udp.runtime.subscription import Subscription

Render = Callable[[Message], bytes]


@click.command()
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True, shell_complete=complete_topic)
@click.option(
    "--where", metavar="FILTER", help='Only messages whose attributes match: s = "AAPL" and p > 100'
)
@click.option(
    "--history", metavar="N", type=HISTORY, default=0, help="Begin with each topic's last N messages."
)
@click.option("-C", "--count", type=click.IntRange(1), metavar="COUNT", help="Stop after this many messages.")
@click.option(
    "-W", "--wait", type=Number(0), metavar="SECONDS", help="Stop then; fail if -C was not reached."
)
@click.option("-v", "--verbose", is_flag=True, help="Print the topic before each message.")
@click.option("-N", "--no-newline", is_flag=True, help="Print no newline after a message.")
@click.option("--json", "as_json", is_flag=True, help="Print each message as a line of JSON.")
@click.option(
    "--overflow",
    type=click.Choice(["wait", "drop"]),
    default="wait",
    show_default=True,
    help="When too far behind: slow the publishers, or lose the oldest messages.",
)
@client_options
def sub(
    patterns: tuple[str, ...],
    where: str | None,
    history: int,
    count: int | None,
    wait: float | None,
    verbose: bool,
    no_newline: bool,
    as_json: bool,
    overflow: str,
    **options: Any,
) -> int:
    """Print the messages of topics. In a pattern, + is one level and # is all the rest.

    Exit status 3 means that messages were missed, or may have been.

    \b
    Examples:
      pubsub-udp sub 'sensors/+/temp' -v
      pubsub-udp sub '#' --where 'celsius > 20' --history 1
      pubsub-udp sub firmware -C 1 -N > firmware.bin
    """
    for pattern in patterns:
        (check_classic_topic if options["classic"] else check_pattern)(pattern)
    parse_filter(where)
    output = Output()
    render = _json_renderer(output) if as_json else _plain_renderer(output, verbose, no_newline)
    printer = _Printer(output, render, count or math.inf)

    async def job() -> int:
        async with connect(**options) as client:
            subscription = await client.subscribe(
                patterns, where=where, history=history, overflow=overflow, on_gap=printer.on_gap
            )
            for pattern in patterns:
                say(f"subscribed to {pattern}")
            timed_out = await printer.print_all(
                subscription, trio.current_time() + (math.inf if wait is None else wait)
            )
        if count and timed_out:
            raise PubSubError(f"only {printer.printed:,} of {count:,} messages came within {wait:g} s")
        return printer.exit_status()

    return run(job, on_sigterm=printer.status_when_stopped)


class _Printer:
    def __init__(self, output: Output, render: Render, count: float) -> None:
        self.printed = 0
        self._output = output
        self._render = render
        self._count = count
        self._missed_any = False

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

    async def print_all(self, subscription: Subscription, deadline: float) -> bool:
        """Returns whether the deadline ended it. That never cuts a message short."""

        async def stop_when_unread() -> None:
            await self._output.reader_gone()
            scope.cancel()

        with trio.CancelScope() as scope, suppress(BrokenPipeError, ConnectionResetError):
            async with in_background(stop_when_unread):
                while self.printed < self._count:
                    with trio.move_on_at(deadline) as waiting:
                        first = await anext(subscription)
                    if waiting.cancelled_caught:
                        return True
                    parts = self._gather(first, subscription)
                    await self._output.write(b"".join(parts))
                    self.printed += len(parts)
        return False

    def _gather(self, first: Message, subscription: Subscription) -> list[bytes]:
        """One write's worth of what has arrived."""
        parts = [self._render(first)]
        size = len(parts[0])
        with suppress(trio.WouldBlock):
            while size < self._output.chunk_size and self.printed + len(parts) < self._count:
                parts.append(self._render(subscription.receive_nowait()))
                size += len(parts[-1]) or 1
        return parts


def _plain_renderer(output: Output, with_topic: bool, no_newline: bool) -> Render:
    end = b"" if no_newline else b"\n"

    def render(message: Message) -> bytes:
        line = b"%b %b" % (message.topic.encode(), message.payload) if with_topic else message.payload
        return (printable(line).encode() if output.is_terminal else line) + end

    return render


def _json_renderer(output: Output) -> Render:
    def render(message: Message) -> bytes:
        try:
            payload = {"payload": message.payload.decode()}
        except UnicodeDecodeError:
            payload = {"payload_base64": base64.b64encode(message.payload).decode()}
        fields = {
            "topic": message.topic,
            **payload,
            "attributes": message.attributes,
            "publisher": message.publisher,
            "index": message.index,
            "time": round(message.time, 6),
            "missed": message.missed,
        }
        # A lone surrogate in an attribute comes out as its JSON escape.
        return json.dumps(fields, ensure_ascii=output.is_terminal).encode(errors="backslashreplace") + b"\n"

    return render
