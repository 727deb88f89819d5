"""`demo --topology`"""

import json
import sys
from pathlib import Path

import pexpect
import pytest

from pubsub_udp.cli.topology.files import EXAMPLES, example_names, read_cases
from pubsub_udp.cli.topology.walkthrough import false_positives
from pubsub_udp.errors import ConfigError
from tests.processes import PATIENCE

CASES = Path(__file__).parents[1] / "cluster" / "tree" / "cases.json"
SMALL = {
    "links": [["A", "B"]],
    "publishers": {"P": {"at": "A"}},
    "subscribers": {"S1": {"at": "B", "filter": "p > 10"}, "S2": {"at": "B", "filter": "p > 50"}},
    "publications": [{"by": "P", "attributes": {"p": 20}}],
}


@pytest.fixture
def write(tmp_path):
    def write(**changes):
        (tmp_path / "case.json").write_text(json.dumps(SMALL | changes))
        return str(tmp_path / "case.json")

    return write


def play(cli, *arguments):
    result = cli.run("demo", "--topology", *arguments)
    assert (result.returncode, result.stderr) == (0, b"")
    return "\n".join(" ".join(line.split()) for line in result.stdout.decode().splitlines())


@pytest.mark.parametrize(
    ("example", "lines"),
    [
        ("six-brokers", ["T_A, or SRT", "path: 1>3 3>4 4>5 4>6", "14 of 14 came true"]),
        ("stock-quotes", ["refused: ", "received by: s3, s4", "25 of 25 came true"]),
        ("rendezvous", ["to B2\nB2 computed bloom filter", "path: B0>B2 B2>B0 ", "3 of 3 came true"]),
    ],
)
def test_an_example_plays_and_its_answers_hold(cli, example, lines):
    shown = play(cli, example)
    assert [line for line in lines if line not in shown] == []
    assert "Enter" not in shown and "$clients" not in shown


def test_a_file_of_several_cases_plays_them_all(cli):
    assert play(cli, str(CASES)).count(" came true.") == len(json.loads(CASES.read_text())["cases"])


def test_flags_overrule_the_file(cli, write):
    assert "B covered subscription" in play(cli, write())
    shown = play(cli, write(subscriptions={"A": []}), "--routing", "flood", "--no-covering")
    assert "flood routing, covering off" in shown and "A p > 10 B\np > 50 B" in shown
    assert "T_A" not in shown and "they were not checked" in shown


def test_receivers_are_checked_under_any_routing(cli, write):
    publication = {"by": "P", "attributes": {"p": 20}, "received_by": ["S2"]}
    result = cli.run("demo", "--topology", write(publications=[publication]), "--no-covering")
    assert result.returncode == 1 and b"expected S2, but found S1" in result.stdout


@pytest.mark.parametrize(
    ("flags", "crossings", "rows"),
    [
        ([], "advertisements 5, subscriptions 4, publications 4", "9, and at most 3"),
        (["--routing=flood"], "advertisements 0, subscriptions 7, publications 4", "7, and at most 2"),
        (
            ["--routing=rendezvous", "--rendezvous=2"],
            "advertisements 0, subscriptions 6, publications 6",
            "2, and at most 2",
        ),
    ],
)
def test_the_costs_of_a_model_are_summed_up(cli, flags, crossings, rows):
    shown = play(cli, "six-brokers", *flags)
    assert f"Links crossed: {crossings}.\nRows that lead to another broker: {rows} at one" in shown


def test_a_cycle_has_a_spare_link_and_names_stay_text(cli, write):
    shown = play(cli, write(name="[bold]\x1b", links=[["A", "B"], ["B", "C"], ["C", "A"], ["B", "A"]]))
    assert "C (spare)" in shown and "path: A>B\n" in shown
    assert shown.startswith("[bold]\\x1b: ")


def test_wrong_answers_are_named_and_fail_the_run(cli, write):
    publication = {"by": "P", "attributes": {"p": 20}, "received_by": ["S2"], "hops": ["A>B"]}
    result = cli.run("demo", "--topology", write(publications=[publication], subscriptions={"A": []}))
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
    assert b"receivers of publication 1: expected S2, but found S1" in result.stdout
    assert b"subscriptions at A: expected none, but found [p > 10] via B" in result.stdout


def test_only_a_downward_hop_outside_the_bloom_filter_is_a_false_positive():
    hops = [("A", "R"), ("R", "B"), ("R", "C")]
    up, *down = ({"action": "forwarded", "broker": source, "to": target} for source, target in hops)
    events = [up, {"action": "computed", "links": ["R>B", "B>S"]}, *down]
    assert false_positives(hops, events) == [("R", "C")]


def test_a_terminal_waits_for_enter_before_each_step(write):
    arguments = ["-m", "pubsub_udp", "demo", "--topology", write()]
    with pexpect.spawn(sys.executable, arguments, timeout=PATIENCE) as terminal:
        for step in (1, 2):
            terminal.expect("Enter goes on")
            assert b"Step %d" % step not in terminal.before
            terminal.sendline()
            terminal.expect(f"Step {step}")
        terminal.expect("Enter goes on")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
        assert (terminal.wait(), b"Traceback" in terminal.before) == (130, False)


def test_no_pause_plays_to_the_end_on_a_terminal(write):
    arguments = ["-m", "pubsub_udp", "demo", "--topology", write(), "--no-pause"]
    with pexpect.spawn(sys.executable, arguments, timeout=PATIENCE) as terminal:
        assert terminal.expect([pexpect.EOF, "Enter goes on"]) == 0
        assert (terminal.wait(), b"Step 3" in terminal.before) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("clean", [EXAMPLES / "stock-quotes.toml", CASES], ids=["toml", "json"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding, clean):
    (tmp_path / "saved.txt").write_text(clean.read_text(), encoding, newline="\r\n")
    assert read_cases(str(tmp_path / "saved.txt")) == read_cases(str(clean))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"link": []}, "unknown field `link`"),
        ({"links": [["A", 2]]}, "Expected `str`, got `int` - at `links[0][1]`"),
        ({"links": []}, "links: they must join 2 to 50 brokers, not 0"),
        ({"links": [["A", "B"], ["C", "D"]]}, "links: none leads from 'A' to 'C'"),
        ({"links": [["A", "A"]]}, "links: 'A' is linked to itself"),
        ({"links": [["A", "\ud800"]]}, "not valid UTF-8"),
        ({"routing": "ring"}, "routing must be one of advertise, flood, rendezvous"),
        ({"rendezvous": "C"}, "rendezvous: 'C' is not one of the brokers (A, B)"),
        (
            {"publications": [{"by": "P", "hops": ["A > B"]}]},
            "'A > B' is no hop; write two names as in 'A>B'",
        ),
        ({"bloom_links": ["B->S1"]}, "bloom_links: 'B->S1' is no hop"),
        ({"covering": []}, "covering: give true"),
        ({"topic": "a/#"}, "which are for subscribing"),
        ({"publishers": {"P": {"at": "C"}}}, "publishers.P: 'C' is not one of the brokers"),
        ({"subscribers": {"P": {"at": "B"}}}, "publishers.P: one client cannot be at two brokers"),
        ({"subscribers": {"A": {"at": "B"}}}, "subscribers.A: a broker has this name"),
        ({"subscribers": {"S": {"at": "B", "filter": "p >> 1"}}}, "subscribers.S: bad filter"),
        ({"publications": [{"by": "S1"}]}, "publications[0]: 'S1' is not one of the publishers (P)"),
        ({"publications": [{"by": "P", "attributes": {"p": [1]}}]}, "publications[0]: attribute 'p'"),
        ({"subscriptions": {"A": [["S9", "B"]]}}, "subscriptions: 'S9' is not one of the subscribers"),
    ],
)
def test_a_mistake_is_named_with_its_key(write, changes, complaint):
    with pytest.raises(ConfigError) as caught:
        read_cases(write(**changes))
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"links": ', "not valid JSON: Expecting value: line 1"),
        ('{"links": [], "links": []}', "the key 'links' is given twice"),
        ("links = [", "not valid TOML"),
        ("", "missing required field `links`"),
        ('{"cases": []}', "it holds no case"),
        ('[[cases]]\nlinks = [["A", "B"]]\n[[cases]]\nlinks = 1', "case 2: Expected `array`"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, complaint):
    (tmp_path / "broken").write_text(text)
    with pytest.raises(ConfigError, match="broken") as caught:
        read_cases(str(tmp_path / "broken"))
    assert complaint in str(caught.value)


def test_wrong_usage_gets_one_line(cli):
    result = cli.run("demo", "--topology", "seven-brokers")
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
    assert ", ".join(example_names()).encode() in result.stderr
    assert b"--routing needs --topology" in cli.run("demo", "--routing", "flood").stderr
    assert b"--loss does not go with" in cli.run("demo", "--topology", "six-brokers", "--loss", "5").stderr
