"""prompt_toolkit runs on a thread, and provides line editing, history and completion."""

import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Final, TextIO, cast

import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.patch_stdout import StdoutProxy
from prompt_toolkit.shortcuts import CompleteStyle

from pubsub_udp.cli.terminal.words import Interrupted, Word, find_word, quote
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.text import printable

REDRAW_INTERVAL: Final = 0.03
BYTES_A_SECOND: Final = 1 << 20  # prompt_toolkit queues output without limit, so a flood waits at the broker

Topics = Callable[[], Awaitable[list[str]]]


class _Completions(Completer):
    def __init__(self, words: Sequence[Word], topics: Topics) -> None:
        """Without words, the whole line is a topic."""
        self._words = words
        self._topics = partial(trio.from_thread.run, topics, trio_token=trio.lowlevel.current_trio_token())

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        typed, needs_quotes = document.text_before_cursor.lstrip(), False
        if self._words:
            first, space, typed = typed.partition(" ")
            if not space:
                names = (word.name for word in self._words if word.name.startswith(first.upper()))
                return [Completion(f"{name} ", -len(first), name) for name in names]
            try:
                arguments = find_word(first, self._words).arguments
            except InvalidArgument:
                arguments = ()
            if not arguments:
                return []
            needs_quotes = len(arguments) > 1
        start = typed.lstrip().lstrip("\"'")
        return [
            Completion(f"{quote(name)} " if needs_quotes else name, -len(typed), name)
            for name in self._topics()
            if name.startswith(start) and printable(name) == name
        ]


class Keyboard:
    def __init__(self) -> None:
        self._commands: PromptSession[str] = PromptSession(
            complete_while_typing=False, complete_style=CompleteStyle.READLINE_LIKE
        )
        self._answers: PromptSession[str] = PromptSession(
            complete_while_typing=False, complete_style=CompleteStyle.READLINE_LIKE
        )
        self._pasted: deque[str] = deque()
        self._unpaid_bytes = 0

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Take over the terminal, so that all output goes above the line that is being typed."""
        with (
            StdoutProxy(sleep_between_writes=REDRAW_INTERVAL) as proxy,
            redirect_stdout(cast(TextIO, proxy)),
            redirect_stderr(cast(TextIO, proxy)),
        ):
            yield

    async def show(self, text: str) -> None:
        sys.stdout.write(f"{printable(text)}\n")
        self._unpaid_bytes += len(text) + 1
        if self._unpaid_bytes > BYTES_A_SECOND * REDRAW_INTERVAL:
            owed, self._unpaid_bytes = self._unpaid_bytes, 0
            await trio.sleep(owed / BYTES_A_SECOND)

    async def read_command(self, title: str, words: Sequence[Word], topics: Topics) -> str:
        return await self._read_line(self._commands, f"{title}> ", _Completions(words, topics))

    async def read_answer(self, question: str, topics: Topics | None) -> str:
        return await self._read_line(
            self._answers, f"{question}: ", _Completions((), topics) if topics else None
        )

    async def _read_line(self, session: PromptSession[str], prompt: str, completer: Completer | None) -> str:
        if not self._pasted:  # A prompt takes several pasted lines as one.
            self._pasted += (await self._prompt(session, prompt, completer)).removesuffix("\n").split("\n")
        return self._pasted.popleft()

    async def _prompt(self, session: PromptSession[str], prompt: str, completer: Completer | None) -> str:
        """Read a line. Raise EOFError on Ctrl-D, and Interrupted on Ctrl-C."""
        session.completer = completer
        ended = threading.Event()

        def read() -> str:
            try:
                return session.prompt(prompt, handle_sigint=False)
            except KeyboardInterrupt:
                raise Interrupted from None
            finally:
                ended.set()

        await trio.sleep(2 * REDRAW_INTERVAL)  # Let the last command's lines out before the prompt is drawn.
        try:
            return await trio.to_thread.run_sync(read, abandon_on_cancel=True)
        except trio.Cancelled:
            # The prompt has to end by itself, or the terminal stays raw. It may not even have begun yet.
            with trio.CancelScope(relative_deadline=2, shield=True):
                while not ended.is_set():
                    _end_prompt(session)
                    await trio.sleep(0.01)
            raise


def _end_prompt(session: PromptSession[str]) -> None:
    application = session.app

    def end() -> None:
        if application.is_running and not application.is_done:
            application.exit(result="")

    if loop := application.loop:
        with suppress(RuntimeError):  # It has just closed.
            loop.call_soon_threadsafe(end)
