"""A terminal connects, and then reads and carries out one line at a time until its input ends."""

import os
from collections import deque
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

from pubsub_udp.cli import exits
from pubsub_udp.cli.running import run
from pubsub_udp.cli.stdio import STDIN, STDOUT, read_lines, source_of
from pubsub_udp.cli.terminal.base import Quit, Terminal
from pubsub_udp.cli.terminal.keyboard import Keyboard
from pubsub_udp.cli.terminal.pipe import Pipe
from pubsub_udp.cli.terminal.words import Interrupted, find_word, split_arguments
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.errors import InvalidArgument, PubSubError
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.runtime.trio.lifetime import plain_nursery


def run_terminal(kind: type[Terminal], options: dict[str, Any]) -> int:
    async def job() -> int:
        acks: deque[Acknowledgement] = deque(maxlen=100)
        async with connect(on_ack=acks.append, **options) as client, AsyncExitStack() as stack:
            stack.enter_context(suppress(BrokenPipeError))
            console: Keyboard | Pipe
            if os.isatty(STDIN) and os.isatty(STDOUT):
                console = Keyboard()
                stack.enter_context(console.in_charge())
                dialect = " in the classic dialect" if options["classic"] else f" as {client.name}"
                await console.show(f"Ready{dialect}. HELP lists the commands.")
            else:
                console = Pipe(await stack.enter_async_context(aclosing(read_lines(*source_of(None)))))
            async with plain_nursery() as nursery:
                nursery.start_soon(client.wait_stopped)
                status = await _converse(kind(client, acks, console.show, nursery), console)
                nursery.cancel_scope.cancel()
            return status
        return exits.DONE

    return run(job, on_sigterm=lambda: exits.DONE)


async def _converse(terminal: Terminal, console: Keyboard | Pipe) -> int:
    while True:
        try:
            line = await console.read_command(terminal.title, terminal.words, terminal.known_topics)
            with suppress(Interrupted):  # At a question, Ctrl-C gives up only the command.
                await _carry_out(line, terminal, console)
        except (EOFError, Quit):
            return exits.DONE
        except Interrupted:
            return exits.INTERRUPTED
        except InvalidArgument as error:
            await console.show(f"  Not done: {error}")


async def _carry_out(line: str, terminal: Terminal, console: Keyboard | Pipe) -> None:
    if not line.strip():
        return
    typed, *rest = line.split(maxsplit=1)
    word = find_word(typed, terminal.words)
    arguments = split_arguments(word, "".join(rest), terminal.own_topics)
    for position, question in list(enumerate(word.arguments))[len(arguments) :]:
        try:
            answer = await console.read_answer(question, None if position else terminal.known_topics)
        except EOFError:
            if isinstance(console, Keyboard):
                return
            raise PubSubError(f"the input ended before the {question.lower()} for {word.name}") from None
        arguments.append(answer if position else answer.strip())
    await word.action(*arguments)
