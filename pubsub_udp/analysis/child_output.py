"""Sends the output of child processes to a file. SparkContext has no argument for that of its Java."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import IO


@contextmanager
def children_write_to(log: IO[bytes]) -> Iterator[None]:
    """Point descriptors 1 and 2 at the log, so that a process started meanwhile inherits it.

    `sys.stdout` and `sys.stderr` move to copies of the descriptors, so other threads can still print.
    """
    with ExitStack() as stack:
        for descriptor, stream, original, redirect in (
            (1, sys.stdout, sys.__stdout__, redirect_stdout),
            (2, sys.stderr, sys.__stderr__, redirect_stderr),
        ):
            if original is None:
                continue  # The process was started with this descriptor closed.
            if not original.closed:
                original.flush()
            copy = stack.enter_context(
                open(os.dup(descriptor), "w", buffering=1, encoding=original.encoding, errors=original.errors)
            )
            stack.callback(os.dup2, copy.fileno(), descriptor)
            if stream is original:
                stack.enter_context(redirect(copy))
            os.dup2(log.fileno(), descriptor)
        yield
