"""Takes a subscription's messages from its inbox, on either event loop.

This is the part of a subscription that runs for each message. It is apart from `subscription.py` so that it
can be compiled, while the public methods stay Python functions, with their signatures and their help.
"""

import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.clock import awake_time, monotonic
from pubsub_udp.errors import Closed
from pubsub_udp.runtime.client_runner import YIELD_INTERVAL, ClientRunner

_awake_time: Final = awake_time  # Compiled code looks any other global name up for each use.


@mypyc_attr(allow_interpreted_subclasses=True)
class MessageIterator:
    def __init__(
        self, runner: ClientRunner, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> None:
        self._runner = runner
        self._loop = runner.loop
        self._subscribed = subscribed
        self._inbox = subscribed.inbox
        self._on_gap = on_gap
        self._yield_at = 0.0
        self._checked_until = 0.0  # Until this time, no further check for expired messages is needed.
        self._closed = False
        # The blocking client keeps here, for each of its threads, a message that has been taken for it.
        self._handed_over: dict[int, Message] = {}
        # On trio these are the last task to take a message and its coroutine, since finding the task anew
        # is slower. On asyncio they are None, because a running task cannot be cancelled there.
        self._task: Any = None
        self._coroutine: Any = None
        runner.callbacks[self._inbox] = self._report_gaps

    def __anext__(self) -> Coroutine[Any, Any, Message]:
        return _next_message(self)  # Compiled, this is a third quicker than an `async def` here.

    def _note_task(self) -> Any:
        self._task = self._loop.current_task()
        self._coroutine = self._task.coro
        return self._task

    def _hand_over_ready(self, thread: int) -> None:
        """Put the next message into `_handed_over`, if it is in the present batch and needs no check.

        This only advances the batch's iterator, so any thread may call it while no task is taking a message.
        """
        if monotonic() < self._checked_until:
            for message in self._inbox.ready:
                self._handed_over[thread] = message
                return

    def _wait(self) -> Awaitable[None]:
        return self._runner.changed(self._inbox)

    @final
    def _advance(self) -> bool:
        now = monotonic()
        has_messages = self._inbox.advance(now, time.time())
        self._checked_until = now + YIELD_INTERVAL
        if self._inbox.gaps:
            self._report_gaps()
        if self._runner.node.has_output:
            self._runner.driver.wake()
        return has_messages

    def _report_gaps(self) -> None:
        while self._inbox.gaps:
            self._on_gap(self._inbox.gaps.popleft())


async def _next_message(iterator: MessageIterator) -> Message:
    task = iterator._task
    if task is not None and not iterator._coroutine.cr_running:
        task = iterator._note_task()
    # This is the test that trio's `checkpoint_if_cancelled` makes. Calling that is much slower.
    if (
        task is not None and task._cancel_status.effectively_cancelled
    ) or _awake_time() >= iterator._yield_at:
        await iterator._loop.checkpoint()
        iterator._yield_at = awake_time() + YIELD_INTERVAL
    else:
        for message in iterator._inbox.ready:  # This is quicker than calling `next`.
            return message
    # Nothing is taken before the last wait has ended.
    while not iterator._advance():
        if iterator._closed or isinstance(iterator._runner.failure, Closed):
            raise StopAsyncIteration
        if iterator._subscribed.failure:
            raise iterator._subscribed.failure
        await iterator._wait()
        iterator._yield_at = awake_time() + YIELD_INTERVAL
    return next(iterator._inbox.ready)
