"""This is the broker on asyncio."""

from pubsub_udp.runtime.asyncio.event_loop import AsyncioLoop
from pubsub_udp.runtime.broker import BaseBroker
from pubsub_udp.runtime.event_loop import EventLoop


class Broker(BaseBroker):
    """The broker runs on asyncio for as long as its `async with` block. Its keywords are the flags."""

    def _current_loop(self) -> EventLoop:
        return AsyncioLoop()
