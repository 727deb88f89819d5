import re

import pytest


def off_and_auto(output, title):
    found = re.search(rf"{title} +([\d,]+) +([\d,]+)\n", output)
    return [int(figure.replace(",", "")) for figure in found.groups()]


@pytest.mark.slow
def test_the_demo_measures_its_relays_loss_shows_what_repair_buys_and_ends_with_a_verdict(cli):
    result = cli.run("demo", "--messages", "1000")
    assert result.returncode == 0, result.stderr
    output = result.stdout.decode()
    assert "All 1,000 arrived" in output
    rows = re.findall(r"the broker +(\d+) of \S+ \S+ +(\d+) of", output)
    assert len(rows) == 2
    for measured, caused in rows:
        assert int(caused) > 20
        assert abs(int(measured) - int(caused)) <= 4
    without, with_repair = off_and_auto(output, "median latency, ms")
    assert 100 <= with_repair < without
    for title in ("that were repaired", "of them repair"):
        without, with_repair = off_and_auto(output, title)
        assert without == 0 < with_repair
    ending = output.rpartition("Verdicts, worst first")[2]
    assert re.findall(r"^\d\. (.*?)\.", ending, re.MULTILINE) == ['Queue: "archive", to client']
