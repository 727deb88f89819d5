"""Without a keyboard, a terminal reads its commands from a pipe or file, and shows no prompts."""

from collections import deque
from collections.abc import AsyncIterator

import trio

from pubsub_udp.cli.stdio import Output
from pubsub_udp.text import printable


class Pipe:
    def __init__(self, lines: AsyncIterator[list[bytes]]) -> None:
        self._source = lines
        self._lines: deque[bytes] = deque()
        self._output = Output()
        self._turn = trio.StrictFIFOLock()

    async def show(self, text: str) -> None:
        async with self._turn:
            await self._output.write(f"{printable(text)}\n".encode())

    async def read_command(self, *for_the_keyboard: object) -> str:
        while not self._lines:
            lines = await anext(self._source, None)
            if lines is None:
                raise EOFError
            self._lines += lines
        return self._lines.popleft().decode(errors="surrogateescape")

    read_answer = read_command
