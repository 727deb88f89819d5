import json
import signal
import subprocess
import sys

from pubsub_udp.runtime.key_files import write_key
from tests.keys import MASTER
from tests.processes import PATIENCE, free_address, wait_for

# It prints each number once `publish` has returned.
FLOOD = """
import itertools, sys
from pubsub_udp import blocking
with blocking.connect(spool=sys.argv[1]) as client:
    for number in itertools.count():
        client.publish("t", str(number))
        print(number, flush=True)
"""


def test_pub_spools_without_a_broker_and_spool_shows_and_sends_it(cli, tmp_path):
    folder, nobody = str(tmp_path / "spool"), free_address()
    spooled = cli.run("pub", "t", "-l", "--spool", folder, "--name", "probe", "-b", nobody, input=b"a\nbc\n")
    assert (spooled.returncode, spooled.stderr) == (0, f"2 messages waiting in the spool {folder}\n".encode())
    shown = cli.run("spool", folder).stdout.decode()
    assert shown.startswith("2 messages waiting, from 'probe'\n  t: 2 messages, 3 bytes, since 20")
    failed = cli.run("spool", folder, "--send", "-b", nobody, "--timeout", "0.1")
    assert failed.returncode == 1 and b"keeps 2 unconfirmed messages: cannot reach" in failed.stderr
    cli.broker()
    sub = cli.sub("t", "-C", "2")
    assert cli.run("spool", folder, "--send").returncode == 0
    assert (sub.wait(), sub.output) == (0, b"a\nbc\n")
    assert json.loads(cli.run("spool", folder, "--json").stdout)["waiting"] == 0


def test_kill_9_in_a_flood_loses_and_repeats_nothing(cli, tmp_path):
    folder = str(tmp_path / "spool")
    cli.broker("--store", str(tmp_path / "store"))
    cli.run("sub", "t", "--durable", "d", "-W", "0")
    command = [sys.executable, "-c", FLOOD, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=cli.environment) as flood:
        try:
            next(line for line in flood.stdout if line == b"500\n")
        finally:
            flood.send_signal(signal.SIGKILL)
        published = 501 + flood.stdout.read().count(b"\n")
        assert flood.wait(PATIENCE) == -signal.SIGKILL
    assert cli.run("spool", folder, "--send").returncode == 0
    assert cli.run("pub", "t", "end").returncode == 0
    sub = cli.sub("t", "--durable", "d")
    wait_for(lambda: sub.output.endswith(b"end\n"))
    numbers = [int(each) for each in sub.output.split()[:-1]]
    assert numbers in (list(range(published)), list(range(published + 1)))  # One may not have been printed.


def test_pub_without_a_spool_does_not_import_one():
    code = "import sys, pubsub_udp.cli.pub; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert b"cli.pub" in modules and b"spool" not in modules and b"sqlite" not in modules


def test_pub_says_what_it_has_kept_and_send_names_a_refusal_once(cli, tmp_path):
    folder, key_file = str(tmp_path / "spool"), str(tmp_path / "key")
    write_key(key_file, MASTER)
    cli.broker("--strict-topics")
    refused = cli.run("pub", "t", "x", "--spool", folder, "--key-file", key_file)
    assert refused.returncode == 0 and b"refused" in refused.stderr and b"1 message waiting" in refused.stderr
    bad = cli.run("pub", "t", "-l", "--json", "--spool", folder, input=b"{}\n{}\nbad\n")
    assert bad.returncode == 1 and b"the spool took 2 messages before this error" in bad.stderr
    for flags, cause in ((["--key-file", key_file], b"refused the connection"), ([], b"does not exist")):
        failed = cli.run("spool", folder, "--send", *flags)
        assert (failed.returncode, failed.stderr.count(cause)) == (1, 1)
