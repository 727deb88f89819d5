"""Hosts for tests that need routes, firewalls or a hosts file: network and mount namespaces of their own."""

import json
import shutil
import subprocess
from functools import cache

import pytest

from tests.fork_server import Forked, can_fork
from tests.processes import COMMAND, PATIENCE, Commands

UNSHARE = ["unshare", "--net", "--mount"]


@cache
def _is_allowed():
    has_programs = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return has_programs and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


class Host(Commands):
    """Runs the command line on a host that has only loopback, and that knows names only from its own file."""

    def __init__(self, stack, folder):
        if not _is_allowed():
            pytest.skip("making a network namespace needs root, util-linux and iproute2")
        folder.mkdir()
        super().__init__(stack, folder)
        # It holds the namespaces open, and ends when its input is closed.
        keeper = subprocess.Popen([*UNSHARE, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        stack.enter_context(keeper)
        keeper.stdin.write(b"\n")
        assert keeper.stdout.readline() == b"\n"
        self.pid = keeper.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--wd"]
        self.command = [*self._enter, *COMMAND]
        self.set_names({})
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        self.shell(
            f"mount --bind {folder}/hosts /etc/hosts",
            f"mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf",
            "echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad",
            "ip link set lo up",
        )

    def _launch(self, arguments, **streams):
        if self.is_fresh or not can_fork(COMMAND):
            return super()._launch(arguments, **streams)
        return Forked(COMMAND, arguments, self.environment, self.pid, **streams)

    def shell(self, *lines):
        subprocess.run([*self._enter, "sh", "-ec", "\n".join(lines)], check=True, timeout=PATIENCE)

    def set_names(self, addresses):
        (self._folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in addresses.items()))

    def plug(self, interface, addresses, other, its_interface, its_addresses):
        """Joins two hosts by a cable. Each end gets the addresses in its string."""
        self.shell(f"ip link add {interface} type veth peer name {its_interface} netns {other.pid}")
        for host, name, assigned in ((self, interface, addresses), (other, its_interface, its_addresses)):
            host.shell(
                *(f"ip address add {each} dev {name}" for each in assigned.split()), f"ip link set {name} up"
            )

    def status(self, broker):
        return json.loads(self.run("status", "--json", "-b", broker).stdout)
