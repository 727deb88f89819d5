"""The runner drives a client node, and lets tasks wait for its parts to change.

The node knows nothing of tasks. It adds each part that has changed, such as an inbox or a request, to its set
`changed`. After every poll the runner empties that set, and wakes the tasks that wait for those parts.
"""

import logging
import math
import os
from collections.abc import Callable
from typing import Final, Literal
from weakref import WeakSet

from pubsub_udp.client.failures import FlushMark
from pubsub_udp.client.node import ClientNode
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.requests import PendingRequest
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import BrokerUnreachable, Closed, InvalidArgument, PubSubError, Unavailable
from pubsub_udp.runtime.driver import Port
from pubsub_udp.runtime.event_loop import Event, EventLoop
from pubsub_udp.wire.control import Code, Outcome

log = logging.getLogger("pubsub_udp")

State = Literal["connecting", "connected", "reconnecting", "refused", "closed"]

PROGRESS_CHECKS: Final = 10  # in one time-out
# `publish` and iteration go at most so long without letting other tasks run. Tests lengthen it, so it is not
# Final, which the compiler would build in.
YIELD_INTERVAL = 0.002
USED_AFTER_FORK: Final = "the client was opened before this process was forked; connect again in this process"


class ClientRunner:
    def __init__(self, loop: EventLoop, node: ClientNode, port: Port, broker: str, timeout: float) -> None:
        self.loop = loop
        self.node = node
        self.driver = loop.driver(node, port, self.notify_waiters, self.notify_waiters)
        self.timeout = timeout
        self.failure: PubSubError | None = None  # why nothing more can be done
        self.publish_until = 0.0  # Until this `awake_time`, `publish` neither yields nor looks for a failure.
        self.time_asleep = -math.inf  # how far `monotonic` is ahead of `awake_time`, at least
        self.publish_slice = YIELD_INTERVAL
        self.callbacks: dict[object, Callable[[], None]] = {}
        self.closers: dict[object, Callable[[], None]] = {}  # These run when the block ends without an error.
        self.state: State = "connecting"
        self.on_state: Callable[[State], object] | None = None
        self._broker = broker
        self._events: dict[object, Event] = {}
        self.is_inherited = False  # This process is a fork of the one that opened the client.
        _runners.add(self)

    def notify_waiters(self) -> bool:
        """Wake the tasks that wait for a part that has changed, and return whether there were any."""
        changed, waits = self.node.changed, len(self._events)
        if self.node in changed:  # Connecting, disconnecting and failing concern every task.
            self.failure = self.failure or self.node.failure
            self.publish_until = 0.0
            changed.update(self._events)
            self.update_state()
        while changed:
            part = changed.pop()
            if part in self._events:
                self._events.pop(part).set()
            if callback := self.callbacks.get(part):
                callback()
        return len(self._events) < waits

    def update_state(self) -> None:
        state: State = "connecting" if self.state == "connecting" else "reconnecting"
        if self.failure or self.node.is_connected:
            state = "closed" if self.failure else "connected"
        elif self.node.key_refusal:
            state = "refused"
        if state != self.state:
            self.state = state
            try:
                if self.on_state:
                    self.on_state(state)
            except Exception:  # A fault in showing the state must not cost the messages that wait.
                log.exception("on_state failed for the state %r", state)

    def on_driver_error(self, error: Exception) -> None:
        """Make every call fail, since nothing drives the node any more."""
        self.failure = self.failure or PubSubError(
            f"the client was stopped by {type(error).__name__}: {error}"
        )
        self.stop()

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
        await self.loop.checkpoint_if_cancelled()
        self.check()

    async def changed(self, part: object) -> None:
        self.check()
        if part not in self._events:
            self._events[part] = self.loop.event()
        await self._events[part].wait()

    async def connected(self, timeout: float) -> None:
        with self.loop.move_on_after(timeout):
            while not self.node.is_connected:
                if refusal := self.node.key_refusal:
                    raise type(refusal)(*refusal.args)
                await self.changed(self.node)
            return
        raise self.unreachable(timeout)

    async def outcome(self, pending: PendingRequest, timeout: float | None = None) -> Outcome:
        timeout = self.timeout if timeout is None else timeout
        self.driver.wake()
        try:
            with self.loop.move_on_after(timeout):
                while pending.outcome is None:
                    await self.changed(pending)
                return pending.outcome
        finally:
            if pending.outcome is None:
                self.node.requests.give_up(pending, monotonic())
                self.driver.wake()
            self._events.pop(pending, None)
        raise self.unreachable(timeout)

    async def succeed(self, pending: PendingRequest, subject: str, timeout: float | None = None) -> bytes:
        outcome = await self.outcome(pending, timeout)
        if outcome.code != Code.OK:
            raise explain(outcome, subject)
        return outcome.body

    async def confirmed(self, mark: FlushMark, timeout: float | None = None) -> None:
        """Wait for at most `timeout`, or without one until the client's time-out passes with no progress."""
        publisher, loop = self.node.publisher, self.loop
        await loop.checkpoint()
        # The time-outs run on the loop's clock, as all others do, so that a suspend does not use them up.
        progress, progress_at = publisher.progress(), loop.time()
        patience, deadline = (
            (self.timeout, math.inf) if timeout is None else (math.inf, progress_at + timeout)
        )
        while not publisher.reached(mark):
            if cause := self.failure or self.node.key_refusal:
                raise publisher.give_up(mark, str(cause))
            if timeout is not None and loop.time() >= deadline:
                raise publisher.give_up(mark, self._why_late(timeout))
            if progress != (progress := publisher.progress()):
                progress_at = loop.time()
            elif loop.time() - progress_at >= patience:
                raise publisher.give_up(mark, str(self.unreachable(patience)))
            with loop.move_on_after(min(patience / PROGRESS_CHECKS, deadline - loop.time())):
                await self.changed(publisher)

    def _why_late(self, timeout: float) -> str:
        if self.node.is_connected and not self.node.unavailability.reason(monotonic()):
            return f"the time-out of {timeout:g} s ran out; they stay queued, so flush again or allow longer"
        return str(self.unreachable(timeout))

    def unreachable(self, timeout: float) -> BrokerUnreachable:
        if reason := self.node.unavailability.reason(monotonic()):
            return Unavailable(f"gave up after {timeout:g} s: {reason}")
        return BrokerUnreachable(
            f"cannot reach a broker at {self._broker} within {timeout:g} s ({self.node.why_silent()});"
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
