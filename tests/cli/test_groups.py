import json
import signal

from tests.processes import wait_for

LINES = b"".join(b"%d\n" % number for number in range(300))


def test_members_of_a_durable_group_print_each_message_once_across_their_runs(cli, tmp_path):
    cli.broker("--store", tmp_path / "data")
    first = cli.sub("jobs", "--group", "g", "--durable", "d", "-C", "100")
    second = cli.sub("$share/g/jobs", "--durable", "d", "-C", "50")
    assert cli.run("pub", "jobs", "-l", input=LINES).returncode == 0
    assert first.wait() == second.wait() == 0
    rest = cli.sub("jobs", "--group", "g", "--durable", "d")
    wait_for(lambda: rest.output.count(b"\n") >= 150)
    assert rest.signal(signal.SIGTERM).wait() == 0
    assert sorted((first.output + second.output + rest.output).split()) == sorted(LINES.split())


def test_since_takes_a_length_of_time_or_a_date(cli, tmp_path):
    (tmp_path / "broker.toml").write_text('keep = "7d"')
    cli.broker("--config", tmp_path / "broker.toml")
    cli.run("pub", "t", "old")
    runs = [cli.start("sub", "t", "--since", since, "-C", "1", "--json") for since in ("24h", "2001-02-03")]
    assert [each.wait() for each in runs] == [0, 0]
    one, other = (json.loads(each.output) for each in runs)
    assert (one["payload"], one["id"]) == ("old", other["id"])
    refused = cli.run("sub", "t", "--since", "yesterday")
    assert refused.returncode == 2 and b"neither a length of time" in refused.stderr
