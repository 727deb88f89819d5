"""Processes exchange JSON values over a pair of pipes, one value on each line."""

import json
from contextlib import suppress
from typing import Any

import trio


class Lines:
    def __init__(self, outgoing: trio.abc.SendStream, incoming: trio.abc.ReceiveStream) -> None:
        self._outgoing = outgoing
        self._incoming = incoming
        self._unread = b""

    async def send(self, value: object) -> None:
        with suppress(trio.BrokenResourceError):  # `receive` reports that the other end has gone.
            await self._outgoing.send_all(json.dumps(value).encode() + b"\n")

    async def receive(self) -> Any:
        while b"\n" not in self._unread:
            if not (more := await self._incoming.receive_some()):
                raise EOFError
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    async def hang_up(self) -> None:
        await self._outgoing.aclose()
