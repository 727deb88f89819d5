"""The blocking client keeps an async context open on a thread of its own, and calls into it from here.

Each call becomes a task on that thread, and the caller waits on a future. If Ctrl-C interrupts the caller,
the task is cancelled.
"""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import trio

from pubsub_udp.errors import Closed, InvalidArgument, PubSubError
from pubsub_udp.runtime.client_runner import USED_AFTER_FORK

Resource = TypeVar("Resource")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_CLOSED = "the client is closed; use it inside its `with` block"


class _BlockFailed(Exception):
    """This makes the async block end with an error when the caller's block has ended with one."""


class EventLoopThread(Generic[Resource]):
    def __init__(self, value: Resource, nursery: trio.Nursery) -> None:
        self.value = value
        self.is_open = True
        # The loop's thread runs these before each call, and once no more calls are taken.
        self.before_call: Callable[[], None] = lambda: None
        self.on_closed: Callable[[], None] = lambda: None
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._thread_id = threading.get_ident()
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Return whether this process is a fork, which has a copy of this object but not its thread."""
        return os.getpid() != self._process

    def takes_calls_from(self, thread: int) -> bool:
        return self.is_open and thread != self._thread_id

    def call(
        self,
        function: Callable[Arguments, Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        future: Future[Result] = Future()

        async def run() -> None:
            future.set_result(await function(*args, **kwargs))

        self._wait(run, future)
        return future.result()

    def call_sync(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        async def run() -> Result:
            return function(*args, **kwargs)

        return self.call(run)

    def close_with(self, function: Callable[..., Awaitable[object]], *args: object) -> None:
        """Call a function that closes something, unless that is closed already or belongs to the parent."""
        if not self.is_inherited:
            with suppress(Closed):
                self.call(function, *args)

    def start(self, task: Callable[..., Awaitable[None]]) -> Callable[[], None]:
        """Start a task as `nursery.start` does, and return a function that cancels it."""
        future: Future[None] = Future()

        async def run() -> None:
            async with trio.open_nursery() as nursery:
                try:
                    await nursery.start(task)
                except PubSubError as error:
                    future.set_exception(error)
                else:
                    future.set_result(None)

        scope = self._wait(run, future)
        future.result()

        async def stop() -> None:
            scope.cancel()

        return partial(self.close_with, stop)

    def _wait(self, run: Callable[[], Awaitable[None]], future: Future[Any]) -> trio.CancelScope:
        """Run a task and wait for the future.

        `trio.from_thread.run` would leave the task running after Ctrl-C, and it would swallow the next
        message.
        """
        if self.is_inherited:
            raise InvalidArgument(USED_AFTER_FORK)
        if threading.get_ident() == self._thread_id:
            raise InvalidArgument("a callback of the blocking client cannot call the client")
        # The caller waits on a bare lock, because Ctrl-C can leave the future's own condition half released.
        scope, waiting, is_done = trio.CancelScope(), threading.Lock(), False
        waiting.acquire()

        def on_done(_: object) -> None:
            nonlocal is_done
            is_done = True
            waiting.release()

        async def guarded() -> None:
            failure: Exception = Closed(_CLOSED)
            try:
                self.before_call()
                with scope:
                    await run()
            except Exception as error:
                failure = error
            finally:
                if not is_done:
                    future.set_exception(failure)

        def begin() -> None:
            future.add_done_callback(on_done)
            if self.is_open:
                self._nursery.start_soon(guarded)
            else:
                future.set_exception(Closed(_CLOSED))

        try:
            self._token.run_sync_soon(begin)
            waiting.acquire()
        except trio.RunFinishedError:
            raise Closed(_CLOSED) from None
        except BaseException:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(scope.cancel)
            raise
        return scope


@contextmanager
def open_loop_thread(
    opener: Callable[[], AbstractAsyncContextManager[Resource]],
) -> Iterator[EventLoopThread[Resource]]:
    opened: Future[EventLoopThread[Resource]] = Future()
    ended: Future[None] = Future()
    leaving: Future[BaseException | None] = Future()  # how the caller's block ended

    async def hold() -> None:
        token, left, scope = trio.lowlevel.current_trio_token(), trio.Event(), trio.CancelScope()

        def on_leaving(future: Future[BaseException | None]) -> None:
            interrupted = not isinstance(future.result(), Exception | None)
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(scope.cancel if interrupted else left.set)

        leaving.add_done_callback(on_leaving)
        with scope, suppress(_BlockFailed):
            async with opener() as value:
                async with trio.open_nursery() as nursery:
                    loop_thread = EventLoopThread(value, nursery)
                    opened.set_result(loop_thread)
                    try:
                        await left.wait()
                    finally:
                        loop_thread.is_open = False
                        loop_thread.on_closed()
                        nursery.cancel_scope.cancel()
                if leaving.result():
                    raise _BlockFailed

    def run() -> None:
        try:
            trio.run(hold)
        except BaseException as error:
            (ended if opened.done() else opened).set_exception(error)
        finally:
            if not ended.done():
                ended.set_result(None)

    def leave(error: BaseException | None) -> None:
        if os.getpid() == process:  # A fork has no thread to wait for.
            leaving.set_result(error)
            ended.result()

    process = os.getpid()
    threading.Thread(target=run, name="pubsub-udp", daemon=True).start()
    try:
        yield opened.result()
    except BaseException as error:
        leave(error)
        raise
    leave(None)
