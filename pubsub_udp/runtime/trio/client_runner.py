"""The runner drives a client node, and lets tasks wait for its parts to change.

The node knows nothing of tasks. It adds each part that has changed, such as an inbox or a request, to its set
`changed`. After every poll the runner empties that set, and wakes the tasks that wait for those parts.
"""

import os
from collections.abc import Callable
from typing import Final
from weakref import WeakSet

import trio

from pubsub_udp.client.failures import FlushMark
from pubsub_udp.client.node import ClientNode
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.requests import PendingRequest
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import BrokerUnreachable, Closed, InvalidArgument, PubSubError, Unavailable
from pubsub_udp.runtime.trio.driver import Driver, Port
from pubsub_udp.wire.control import Code, Outcome

PROGRESS_CHECKS: Final = 10  # in one time-out
YIELD_INTERVAL: Final = 0.002  # the longest that `publish` and iteration go without letting other tasks run
USED_AFTER_FORK: Final = "the client was opened before this process was forked; connect again in this process"


class ClientRunner:
    def __init__(self, node: ClientNode, sock: Port, broker: str, timeout: float) -> None:
        self.node = node
        self.driver = Driver(node, sock, self.notify_waiters, self.notify_waiters)
        self.timeout = timeout
        self.failure: PubSubError | None = None  # why nothing more can be done
        self.publish_until = 0.0  # Until this `awake_time`, `publish` neither yields nor looks for a failure.
        self.callbacks: dict[object, Callable[[], None]] = {}
        self._broker = broker
        self._events: dict[object, trio.Event] = {}
        self.is_inherited = False  # This process is a fork of the one that opened the client.
        _runners.add(self)

    def notify_waiters(self) -> bool:
        """Wake the tasks that wait for a part that has changed, and return whether there were any."""
        changed, waits = self.node.changed, len(self._events)
        if self.node in changed:  # Connecting, disconnecting and failing concern every task.
            self.failure = self.failure or self.node.failure
            self.publish_until = 0.0
            changed.update(self._events)
        while changed:
            part = changed.pop()
            if part in self._events:
                self._events.pop(part).set()
            if callback := self.callbacks.get(part):
                callback()
        return len(self._events) < waits

    def stop(self) -> None:
        self.failure = self.failure or Closed("the client is closed; use it inside its `async with` block")
        self.callbacks.clear()
        self.node.changed.add(self.node)
        self.notify_waiters()

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    async def check_before_call(self) -> None:
        """Raise if the task is cancelled or the client has stopped, so that a call has no effect then."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check()

    async def changed(self, part: object) -> None:
        self.check()
        if part not in self._events:
            self._events[part] = trio.Event()
        await self._events[part].wait()

    async def connected(self) -> None:
        with trio.move_on_after(self.timeout):
            while not self.node.is_connected:
                await self.changed(self.node)
            return
        raise self.unreachable()

    async def outcome(self, pending: PendingRequest) -> Outcome:
        self.driver.wake()
        try:
            with trio.move_on_after(self.timeout):
                while pending.outcome is None:
                    await self.changed(pending)
                return pending.outcome
        finally:
            if pending.outcome is None:
                self.node.requests.give_up(pending, monotonic())
                self.driver.wake()
            self._events.pop(pending, None)
        raise self.unreachable()

    async def succeed(self, pending: PendingRequest, subject: str) -> bytes:
        outcome = await self.outcome(pending)
        if outcome.code != Code.OK:
            raise explain(outcome, subject)
        return outcome.body

    async def confirmed(self, mark: FlushMark) -> None:
        publisher = self.node.publisher
        await trio.lowlevel.checkpoint()
        # The time-out runs on trio's clock, as all others do, so that a suspend does not use it up.
        progress, progress_at = publisher.progress(), trio.current_time()
        while not publisher.reached(mark):
            if self.failure:
                raise publisher.give_up(mark, str(self.failure))
            if progress != (progress := publisher.progress()):
                progress_at = trio.current_time()
            elif trio.current_time() - progress_at >= self.timeout:
                raise publisher.give_up(mark, str(self.unreachable()))
            with trio.move_on_after(self.timeout / PROGRESS_CHECKS):
                await self.changed(publisher)

    async def close(self, within: float, failed: bool) -> None:
        """Close the session, even when cancelled, which saves the broker a wait of three keep-alives."""
        self.stop()
        self.node.unthrottle()
        self.driver.service()  # The last replies and requests leave before the CLOSE cuts them off.
        self.node.close(monotonic(), failed)
        with trio.CancelScope(relative_deadline=within, shield=True):
            await self.driver.run(until=lambda: self.node.is_closed)

    def unreachable(self) -> BrokerUnreachable:
        if reason := self.node.unavailability.reason(monotonic()):
            return Unavailable(f"gave up after {self.timeout:g} s: {reason}")
        return BrokerUnreachable(
            f"cannot reach a broker at {self._broker} within {self.timeout:g} s ({self.node.why_silent()});"
            f" {self.node.advice()}"
        )


def _stop_inherited_clients() -> None:
    """Make a child's copies of the clients fail, because their connections belong to the parent."""
    for runner in _runners:
        runner.is_inherited, runner.publish_until = True, 0.0
        runner.failure = InvalidArgument(USED_AFTER_FORK)


_runners: WeakSet[ClientRunner] = WeakSet()
if os.name == "posix":
    os.register_at_fork(after_in_child=_stop_inherited_clients)
