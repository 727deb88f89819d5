import io
import os
import sys
import time

import click
import pytest
from rich.cells import cell_len

from pubsub_udp.cli import analyze_progress
from pubsub_udp.cli.analyze import print_report
from pubsub_udp.cli.analyze_times import Interval, Moment
from tests.analysis.documents import HOSTILE_NAMES, at, crowd, document, link, with_names
from tests.processes import wait_for


@pytest.fixture
def shown(capsys, monkeypatch):
    def show(report, width=80, **options):
        monkeypatch.setenv("COLUMNS", str(width))
        print_report(report, **options)
        return capsys.readouterr().out

    return show


@pytest.mark.parametrize("width", [80, 120])
def test_thousands_of_links_stay_short_and_within_the_width(shown, width):
    lines = shown(crowd(), width).splitlines()
    assert lines[0].startswith("Healthy") and lines[2] == "Findings"
    assert len(lines) < 100
    assert max(map(cell_len, lines)) <= width
    assert "2,990 more links left out: see --all, --json or --out." in lines


def test_all_shows_every_row(shown):
    output = shown(crowd(30), over_time=True, all_rows=True)
    assert "left out" not in output
    assert all(f"probe-{number}" in output for number in range(2, 32))
    assert "40 more intervals left out" in shown(crowd(30), over_time=True)


def test_long_addresses_and_large_figures_are_not_cut(shown):
    address = "[2001:db8:1111:2222:3333:4444:5555:6666]:40000"
    output = shown(document(links=[link(lost=1_234_567, sent=987_654_321, dst=address)]))
    tables = output.partition("Links, worst first")[2]
    assert {address, "987,654,321", "1,234,567"} <= set(tables.split())
    assert max(map(cell_len, output.splitlines())) <= 80


def test_names_stay_text(shown):
    output = shown(with_names([*HOSTILE_NAMES, "a\x1b[2J\nb\u202e\udcff"]))
    assert all(name in output for name in [*HOSTILE_NAMES, r"a\x1b[2J\nb\u202e\udcff"])
    assert output.replace("\n", "").isprintable()


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    print_report(with_names(["温"]))
    assert rb"\u6e29" in stream.buffer.getvalue()


def test_a_log_gets_plain_lines_of_progress_but_none_from_a_short_run(capsys, monkeypatch):
    monkeypatch.setattr(analyze_progress, "SHORTEST_PAUSE", 60)
    with analyze_progress.showing_progress() as on_progress:
        on_progress("reading", 0.5)
    assert capsys.readouterr() == ("", "")

    monkeypatch.setattr(analyze_progress, "SHORTEST_PAUSE", 0.01)
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with analyze_progress.showing_progress() as on_progress:
        on_progress("reading", 0.5)
        wait_for(lambda: "progress: reading, 50%, after " in log.getvalue())
    assert all(line.isprintable() for line in log.getvalue().split("\n"))


def test_a_terminal_gets_a_bar_and_its_cursor_back(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(KeyboardInterrupt), analyze_progress.showing_progress() as on_progress:
        on_progress("reading", 0.5)
        raise KeyboardInterrupt
    output, bar = capsys.readouterr()
    assert output == ""
    assert "reading" in bar and "50%" in bar
    assert bar.rfind("\x1b[?25h") > bar.rfind("\x1b[?25l")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0", 0),
        ("1.5m", 90),
        ("250ms", 0.25),
        ("1700000000.000000001", at(0) + 1),
        ("1700000000000000001", at(0) + 1),
        ("2023-11-14T22:13:20Z", at(0)),
        ("2023-11-14 22:13:20.500 UTC", at(0.5)),
        ("2023-11-14T23:13:20.000000001+01:00", at(0) + 1),
    ],
)
def test_a_time_is_relative_or_exact_to_the_nanosecond(text, value):
    assert Moment()(text) == value


def test_a_time_without_a_zone_is_local(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "TZ", "EST5")
        time.tzset()
        value = Moment()("2023-11-14T17:13:20")
    time.tzset()
    assert value == at(0)


@pytest.mark.parametrize("text", ["", "soon", "-5", "nan", "inf", "22:13", "1700000000000", "1960-01-01"])
def test_a_bad_time_is_refused_with_the_forms_that_work(text):
    with pytest.raises(click.BadParameter, match="ISO 8601"):
        Moment()(text)


def test_an_interval_takes_units():
    assert [Interval()(text) for text in ("10", "100ms", "5m", "auto")] == [10, 0.1, 300, "auto"]
