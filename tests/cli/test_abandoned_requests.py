"""A request that waits at its server does not start once its caller has given up."""

import signal
import threading

import trio
import trio.testing

import pubsub_udp
from pubsub_udp import blocking
from tests.processes import PATIENCE, wait_for


def test_a_request_that_waited_in_a_suspended_servers_socket_is_not_run(cli, tmp_path):
    cli.broker()
    server = cli.start("serve", "job", "--keepalive", "600", "--", "tee", "-a", str(tmp_path / "ran"))
    server.said("serving job")
    server.signal(signal.SIGSTOP)
    assert cli.run("request", "job", "late", "--timeout", "1").returncode == 1
    server.signal(signal.SIGCONT)
    assert cli.run("request", "job", "wanted").stdout == b"wanted"
    assert (tmp_path / "ran").read_text() == "wanted"


def test_a_request_that_timed_out_behind_another_job_is_not_run(cli, tmp_path):
    cli.broker()
    ran, gate = tmp_path / "ran", tmp_path / "gate"
    program = f"cat >> {ran}; until [ -e {gate} ]; do sleep 0.05; done"
    cli.start("serve", "job", "--jobs", "1", "--", "sh", "-c", program).said("serving job")
    cli.start("request", "job", "first,", "--timeout", str(PATIENCE))
    wait_for(ran.exists)
    assert cli.run("request", "job", "late,", "--timeout", "1").returncode == 1
    gate.touch()
    assert cli.run("request", "job", "last").returncode == 0
    assert ran.read_text() == "first,last"


async def test_a_request_that_is_cancelled_while_it_waits_for_a_thread_is_not_run(cli, monkeypatch):
    monkeypatch.setattr(blocking, "HANDLER_THREADS", 1)
    address, ran, gate = cli.broker().address, [], threading.Event()

    def handler(payload):
        ran.append(payload)
        gate.wait(PATIENCE)

    async def start_and_let_arrive(nursery, payload):
        nursery.start_soon(caller.request, "job", payload)
        await trio.testing.wait_all_tasks_blocked()
        await caller.topics()  # the broker has passed the request on
        server.topics()  # and the server has read it

    with blocking.connect(address) as server, server.serve("job", handler):
        async with pubsub_udp.connect(address, timeout=PATIENCE) as caller, trio.open_nursery() as nursery:
            await start_and_let_arrive(nursery, b"first")
            async with trio.open_nursery() as impatient:
                await start_and_let_arrive(impatient, b"cancelled")
                impatient.cancel_scope.cancel()
            await caller.topics()
            server.topics()
            gate.set()
            await caller.request("job", b"last")
    assert ran == [b"first", b"last"]
