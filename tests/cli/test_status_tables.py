import pytest

from pubsub_udp.cli.status_tables import render_status
from pubsub_udp.cli.tables import open_console
from tests.broker.groups.pools import Pool


@pytest.fixture
def found():
    """Return the status of a broker at which one member of a group holds three messages."""
    pool = Pool()
    pool.worker(name="w\x1b[0m", ack="manual", order="topic").finish = lambda message: False
    pool.send(3)
    pool.run_for(1)
    return pool.status("a")


def lines_of(found):
    console = open_console(is_terminal=False)
    with console.capture() as captured:
        console.print(render_status(found, {}))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_a_group_is_shown_with_what_each_member_holds(found):
    lines = lines_of(found)
    header = lines.index("group patterns order unacked redelivered members (unacked)")
    assert lines[header + 2] == r"g t/# topic 3 0 w\x1b[0m (3)"


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0.4, "0 s"), (119.9, "119 s"), (120, "2 min"), (9000, "2 h"), (700_000, "8 d")]
)
def test_when_a_client_was_last_heard_has_a_fitting_unit(found, seconds, shown):
    found["clients"][0]["last_heard_s"] = seconds
    assert f" {shown} ago " in next(line for line in lines_of(found) if line.startswith("p "))


def test_the_status_of_an_earlier_release_is_shown_without_that_column(found):
    for row in found["clients"]:
        del row["last_heard_s"]
    assert "client address rtt ms queued missed nice" in lines_of(found)
