"""Starts the command line as forks of a process that has already imported it.

Most verbs that the tests run spend nine tenths of their time on imports. A fork is still a real process, with
its own streams, signals and exit status, and it ends through Python's usual exit. The forks of one server do
share their imports and the seed of `hash`, so a test that depends on either needs a fresh process.

The fork server of `multiprocessing` does not fit. There is only one of it, so it could not also serve a
released version or another environment, and its children skip the handlers of `atexit`.
"""

import atexit
import ctypes
import gc
import inspect
import io
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

MODULE = ["-m", "pubsub_udp"]
# Any other variable may have an effect on the start of Python or on an import, so it gets its own server.
READ_LATE = ("PUBSUB_UDP_BROKER", "PUBSUB_UDP_KEY_FILE", "PYTEST_CURRENT_TEST")
# The verbs import these only when a flag asks for them.
OFTEN_NEEDED = ("pubsub_udp.runtime.key_files", "pubsub_udp.store.sqlite")
MAX_REQUEST = 1 << 20


def can_fork(command):
    return sys.platform == "linux" and command[0] == sys.executable and command[-2:] == MODULE


class Forked(subprocess.Popen):
    """A `Popen` whose process is a child of the server, which reports its exit status."""

    def __init__(self, command, arguments, env, host=None, **streams):
        """`host` is the id of a process whose network and mount namespaces the fork enters."""
        early = frozenset((name, value) for name, value in env.items() if name not in READ_LATE)
        self._server = _server_for(tuple(command[: -len(MODULE)]), early)
        self._request = {
            "arguments": [os.fsdecode(each) for each in arguments],
            "environment": {name: os.fsdecode(value) for name, value in env.items()},
            "folder": os.getcwd(),
            "host": host,
            "ignored": [each for each in signal.valid_signals() if signal.getsignal(each) == signal.SIG_IGN],
        }
        super().__init__([*command, *arguments], **streams)

    def _execute_child(self, *arguments):
        """`Popen` calls this once it has opened the streams. All three must be given."""
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(self._server, [json.dumps(self._request).encode()], [*streams, theirs.fileno()])
        self._close_pipe_fds(*ends)
        self.pid = self._read_report(b"pid")

    def _read_report(self, expected):
        kind, _, number = self._reports.recv(64).partition(b" ")
        assert kind == expected, "the fork or its server has failed, and has said why on standard error"
        return int(number)

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            self._reports.settimeout(timeout and max(timeout, 0))
            try:
                self.returncode = self._read_report(b"status")
            except (BlockingIOError, TimeoutError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._reports.close()
        return self.returncode


@cache
def _server_for(python, environment):
    """Start a server, which ends when this process closes the returned socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # Run as a script, this file would put its own folder on the path, where `-m` puts the current one.
    program = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    with theirs:
        server = subprocess.Popen([*python, "-c", program], stdin=theirs, env=dict(environment))
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


def serve():
    """Fork for each request on standard input. Each fork runs the command line and exits from here."""
    atexit.register(_leave_modules_whole)  # The handler that is registered first runs last.
    from pubsub_udp.cli.main import VERBS, verbs

    for verb in VERBS:
        verbs.get_command(None, verb)
    for name in OFTEN_NEEDED:
        import_module(name)
    gc.freeze()
    if request := _fork_on_request():
        _become(*request)
        runpy.run_module("pubsub_udp", run_name="__main__")


def _leave_modules_whole():
    """Keep Python's exit from taking the modules apart, for which a fork would copy all of their memory."""
    for name in sys.modules.keys() - sys.builtin_module_names:
        del sys.modules[name]


def _fork_on_request():
    """Return the request in each fork, and None in the server once the tests have ended."""
    reports = {}  # by process id
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal that has a handler wakes the loop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C, the tests still wait for their processes.
    with socket.socket(fileno=os.dup(0)) as requests, woken, waker:
        while True:
            if woken in select.select([requests, woken], [], [])[0]:
                woken.recv(4096)
                _report_exits(reports)
                continue
            request, descriptors, *_ = socket.recv_fds(requests, MAX_REQUEST, 4)
            if not request:
                return None
            *streams, report = descriptors
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                for other in reports.values():
                    other.close()
                return json.loads(request), streams, report
            reports[pid] = socket.socket(fileno=report)
            for each in streams:
                os.close(each)


def _report_exits(reports):
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with reports.pop(ended[0]) as report, suppress(OSError):
                report.send(b"status %d" % os.waitstatus_to_exitcode(ended[1]))


def _become(request, streams, report):
    """Give the fork what a fresh process would have inherited from the test, and then report its id."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in request["ignored"] else default)
    if request["host"]:
        _enter_namespaces_of(request["host"])
    os.chdir(request["folder"])
    os.environ.update(request["environment"])
    sys.argv[1:] = request["arguments"]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        stream = _reopened(getattr(sys, name))
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.write(report, b"pid %d" % os.getpid())
    os.close(report)


def _enter_namespaces_of(pid):
    libc = ctypes.CDLL(None, use_errno=True)  # `os.setns` needs Python 3.12.
    for kind in ("net", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace of process {pid}")


def _reopened(old):
    """Make a standard stream again, since it remembers what kind of file it was opened on."""
    is_unbuffered = old.write_through and old.mode == "w"
    binary = open(old.fileno(), f"{old.mode}b", 0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
    getattr(binary, "raw", binary).name = old.name
    by_lines = not old.write_through and (binary.isatty() or old.fileno() == 2)
    stream = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", by_lines, old.write_through)
    stream.mode = old.mode
    return stream


if __name__ == "__main__":
    serve()
