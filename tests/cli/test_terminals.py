import re
import signal
import termios
from contextlib import closing

import pexpect
import pyte
import pytest

from tests.processes import COMMAND, wait_for

UP, LEFT, TAB, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\t", "\x03", "\x04"


class Screen:
    """A terminal's program in a real pseudo-terminal, and what a person would see of it."""

    def __init__(self, cli, *arguments):
        self.raw = b""
        self._screen = pyte.Screen(100, 60)
        self._stream = pyte.ByteStream(self._screen)
        environment = cli.environment | {"TERM": "xterm"}
        self.child = pexpect.spawn(
            COMMAND[0], [*COMMAND[1:], *arguments], env=environment, dimensions=(60, 100)
        )
        self._screen.write_process_input = self.child.send  # answers to "where is the cursor?"
        self.prompt = f"{arguments[0]}>"
        self.waits_with(self.prompt)

    @property
    def lines(self):
        try:
            while True:
                data = self.child.read_nonblocking(65536, 0)
                self.raw += data
                self._stream.feed(data)
        except (pexpect.TIMEOUT, pexpect.EOF):
            return [line.rstrip() for line in self._screen.display if line.strip()]

    def waits_with(self, last_line):
        wait_for(lambda: self.lines[-1:] == [last_line], repr(last_line))

    def shows(self, text, times=1):
        wait_for(lambda: sum(text in line for line in self.lines) >= times, repr(text))

    def enter(self, keys, answer, times=1):
        self.child.send(keys + "\r")
        self.shows(answer, times)
        self.waits_with(self.prompt)

    def exit_status(self):
        wait_for(lambda: self.lines is None or not self.child.isalive())
        assert "Traceback" not in "".join(self.lines)
        return self.child.exitstatus

    def close(self):
        self.child.close(force=True)


@pytest.mark.parametrize("flags", [[], ["--classic"]])
def test_a_lesson_in_two_terminals(cli, flags):
    cli.broker("--strict-topics")
    with (
        closing(Screen(cli, "publisher", *flags)) as publisher,
        closing(Screen(cli, "subscriber", *flags)) as subscriber,
    ):
        subscriber.enter("sub local news", "This topic does not exist.")
        publisher.child.send("create\r")
        publisher.waits_with("Topic:")
        publisher.enter("local news", "Topic creation successful.")
        assert re.fullmatch(r"  ACK of CREATION: sequence \d+, round trip [\d.]+ ms", publisher.lines[-3])
        subscriber.enter(UP, "Subscription successful.")

        subscriber.child.send("unsubscri")
        subscriber.waits_with("subscriber> unsubscri")
        publisher.enter("P local news rain at noon", "Publication successful.")
        subscriber.shows("[local news] rain at noon")
        subscriber.waits_with("subscriber> unsubscri")
        subscriber.child.send("be lo" + TAB)
        subscriber.waits_with("subscriber> unsubscribe local news")
        subscriber.enter("", "Unsubscription successful.")

        publisher.child.send("QUIT\r")
        subscriber.child.send(CTRL_D)
        assert publisher.exit_status() == subscriber.exit_status() == 0


def test_editing_and_completion_of_words_and_the_brokers_topics(cli):
    cli.broker()
    subscriber = cli.sub("two words", "-C", "1")
    with closing(Screen(cli, "publisher")) as publisher:
        publisher.child.send("pu" + TAB)
        publisher.waits_with("publisher> PUBLISH")
        publisher.child.send("tw" + TAB)
        publisher.waits_with('publisher> PUBLISH "two words"')
        publisher.enter("helo" + LEFT + "l", "Publication successful.")
        assert (subscriber.wait(), subscriber.output) == (0, b"hello\n")
        publisher.enter("\x1b[200~create\npasted\ncreate too\x1b[201~", "Topic creation successful.", times=2)
        publisher.child.send("drop\r")
        publisher.waits_with("Topic:")
        publisher.child.send(CTRL_C)
        publisher.waits_with("publisher>")
        publisher.child.send(CTRL_C)
        assert publisher.exit_status() == 130


def test_control_characters_never_reach_the_terminal_raw(cli):
    cli.broker()
    with closing(Screen(cli, "subscriber")) as subscriber:
        subscriber.enter("s #", "Subscription successful.")
        cli.run("pub", "t\x1b[5m", "-f", "-", input=b"\x1b]0;owned\x07\r\xff")
        subscriber.shows("[t\\x1b[5m] \\x1b]0;owned\\x07\\r\\xff")
        subscriber.enter("topics", "  t\\x1b[5m")
        assert b"\x1b]0;" not in subscriber.raw and b"\x1b[5m" not in subscriber.raw


@pytest.mark.parametrize(("ending", "status"), [("signal", 0), ("eviction", 1)])
def test_an_end_from_outside_leaves_the_terminal_sane(cli, ending, status):
    cli.broker()
    with closing(Screen(cli, "subscriber", "--name", "s")) as subscriber:
        subscriber.enter("s t", "Subscription successful.")
        assert not termios.tcgetattr(subscriber.child.child_fd)[3] & termios.ICANON
        if ending == "signal":
            subscriber.child.kill(signal.SIGTERM)
        else:
            cli.run("evict", "s")
            subscriber.shows("was evicted")
        assert subscriber.exit_status() == status
        assert termios.tcgetattr(subscriber.child.child_fd)[3] & termios.ICANON


def test_commands_from_a_pipe(cli):
    cli.broker()
    subscriber = cli.sub("#", "-v", "-C", "3")
    script = b"c a b\r\nCREATE a b\n\npublish\na b\n one \n"
    script += b"pub 'c d' \xff\nPub e\nthree\nfly\nd a b\nd a b\ntop\nst\nhelp\nq\nc never\n"
    result = cli.run("publisher", input=script)
    lines = [line.strip() for line in result.stdout.decode().splitlines()]
    assert result.returncode == 0
    assert [line for line in lines if not line.startswith("ACK of")][:10] == [
        "Topic creation successful.",
        "This is already a topic.",
        *["Publication successful."] * 3,
        "Not done: there is no command 'fly'; try CREATE, PUBLISH, DROP, TOPICS, STATS, HELP, QUIT",
        "Topic removal successful.",
        "This topic does not exist.",
        "c d",
        "e",
    ]
    assert sum(line.startswith("ACK of") for line in lines) == 8
    assert ["published", "3"] in [line.split() for line in lines]
    assert (subscriber.wait(), subscriber.output) == (0, b"a b  one \nc d \xff\ne three\n")
    assert b"never" not in cli.run("topic", "list").stdout
    assert cli.run("publisher", input=b"publish t\n").returncode == 1


def test_a_filter_that_is_typed_after_a_topic_gets_a_hint(cli):
    cli.broker()
    shown = cli.run(
        "subscriber", input=b"subscribe somewhere\nsubscribe stock where p > 100\n"
    ).stdout.decode()
    assert shown.count("For a filter, use `pubsub-udp sub --where`") == 1
