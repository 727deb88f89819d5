from datetime import timedelta

from pubsub_udp import blocking
from tests.processes import PATIENCE


def test_keep_holds_a_message_that_nobody_had_subscribed_to(cli):
    with blocking.connect(cli.broker("--keep", "7d").address) as client:
        client.publish("t", b"early")
        client.flush()
        assert client.subscribe("t", since=timedelta(hours=1)).receive(PATIENCE).payload == b"early"


def test_a_wrong_duration_is_refused_with_examples(cli):
    result = cli.run("broker", "--listen=127.0.0.1:0", "--keep", "a week")
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == 2 and "--keep" in line and "7d" in line
