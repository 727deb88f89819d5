"""`pubsub-udp serve`"""

import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final

import click
import trio

from pubsub_udp.cli import exits
from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.queued_stderr import queued_stderr
from pubsub_udp.cli.running import run, say
from pubsub_udp.errors import PubSubError, RequestFailed
from pubsub_udp.matching.names import check_command
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.runtime.trio.lifetime import in_background, plain_nursery
from pubsub_udp.wire.header import MAX_MESSAGE

COMPLAINT_SIZE: Final = 1000  # This much of the end of a failed program's standard error goes to the caller.


@click.command(short_help="Answer a command by running a program.")
@click.argument("command", metavar="NAME")
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--jobs", type=click.IntRange(1), default=16, show_default=True, help="How many may run at once."
)
@client_options
def serve(command: str, program: tuple[str, ...], jobs: int, **options: Any) -> int:
    """Answer requests by running COMMAND, with the body on its standard input and without a shell.

    Its standard output is the reply. If it fails, the caller gets an error.

    \b
    Example:
      pubsub-udp serve shout -- tr a-z A-Z
    """
    check_command(command)
    if shutil.which(program[0]) is None:
        raise PubSubError(
            f"there is no program {program[0]!r} to run; for a shell command, write: -- sh -c '...'"
        )

    async def job() -> None:
        async with connect(**options) as client, plain_nursery() as nursery:
            await nursery.start(
                client._serve, command, partial(_run_program, program), trio.CapacityLimiter(jobs)
            )
            say(f"serving {command}")

    with queued_stderr():
        return run(job, on_sigterm=lambda: exits.DONE)


async def _run_program(program: Sequence[str], body: bytes) -> bytes:
    pipe = subprocess.PIPE
    process = await trio.lowlevel.open_process(program, stdin=pipe, stdout=pipe, stderr=pipe)
    stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
    assert stdin and stdout and stderr
    reply, complaint = bytearray(), bytearray()

    async def feed() -> None:
        with suppress(trio.BrokenResourceError):  # The program need not read its input.
            await stdin.send_all(body)
        await stdin.aclose()

    async def listen() -> None:
        async for chunk in stderr:
            complaint[:] = (complaint + chunk)[-COMPLAINT_SIZE:]

    try:
        async with stdin, stdout, stderr, in_background(feed), trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            async for chunk in stdout:
                reply += chunk
                if len(reply) > MAX_MESSAGE:
                    nursery.cancel_scope.cancel()
            await process.wait()
    finally:
        if process.poll() is None:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
    if len(reply) > MAX_MESSAGE:
        raise RequestFailed(f"{program[0]} wrote more than the 16 MiB that a reply may have")
    if status := process.returncode:
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        words = " ".join(complaint.decode(errors="replace").split())
        raise RequestFailed(f"{program[0]} {ending}" + (f": {words}" if words else ""))
    return bytes(reply)
