"""A process that forks while a client is open. Each program runs on its own, so that pytest is not forked."""

import subprocess
import sys
from textwrap import dedent, indent

import pytest

from tests.processes import PATIENCE

BLOCKING = """
import os, sys
import pubsub_udp
from pubsub_udp import blocking

with blocking.connect() as client, client.subscribe("t") as subscription, client.serve("e", bytes) as service:
    child = os.fork()
    if not child:
{}
    else:
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        client.publish("t", client.request("e", "parent"))
        print(subscription.receive().payload.decode())
"""
ADVICE = "the client was opened before this process was forked; connect again in this process"


def output_of(cli, program):
    cli.broker()
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=cli.environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def with_child(cli, code):
    return output_of(cli, BLOCKING.format(indent(dedent(code), " " * 8)))


def test_each_use_of_an_inherited_blocking_client_says_to_connect_again(cli):
    code = """
        for call in (
            lambda: client.publish("t", "child"), client.flush, client.statistics,
            lambda: client.serve("other", bytes), subscription.receive, lambda: next(subscription),
        ):
            try:
                call()
            except pubsub_udp.InvalidArgument as error:
                print(error)
    """
    assert with_child(cli, code) == [*[ADVICE] * 6, "status 0", "parent"]


@pytest.mark.parametrize(
    ("code", "status"), [("pass", 0), ("sys.exit(7)", 7), ("subscription.close(); service.close()", 0)]
)
def test_a_child_leaves_the_block_at_once_and_the_parent_goes_on(cli, code, status):
    assert with_child(cli, code) == [f"status {status}", "parent"]


def test_a_child_can_open_a_client_of_its_own(cli):
    code = 'with blocking.connect() as own: own.publish("t", "child")'
    assert with_child(cli, code) == ["status 0", "child"]


def test_an_inherited_async_client_does_not_take_a_message_that_it_cannot_send(cli):
    program = """
        import os, trio, pubsub_udp

        async def main():
            async with pubsub_udp.connect() as client:
                if not os.fork():
                    try:
                        client.publish_nowait("t", "child")
                    except pubsub_udp.InvalidArgument as error:
                        print(error, flush=True)
                    os._exit(0)
                os.wait()
                print(await client.topics())

        trio.run(main)
    """
    assert output_of(cli, dedent(program)) == [ADVICE, "[]"]
