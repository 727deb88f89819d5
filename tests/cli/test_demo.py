import re


def test_the_demo_measures_the_loss_that_its_relay_caused(cli):
    result = cli.run("demo", "--messages", "1000")
    assert result.returncode == 0, result.stderr
    output = result.stdout.decode()
    assert "All 1,000 arrived" in output
    rows = re.findall(r"the broker +(\d+) of \S+ \S+ +(\d+) of", output)
    assert len(rows) == 2
    for measured, caused in rows:
        assert int(caused) > 20
        assert abs(int(measured) - int(caused)) <= 4
