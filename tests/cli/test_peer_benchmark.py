"""The benchmark's machinery, on small jobs. Nothing here depends on speed."""

import click
import pytest

from pubsub_udp import blocking
from tools.bench.__main__ import report
from tools.bench.job import Job
from tools.bench.processes import Host
from tools.bench.rows import ROWS
from tools.bench.runs import OURS, SEALED, ZEROMQ, flowing, latencies, serving


@pytest.mark.parametrize("system", [SEALED, ZEROMQ])
def test_every_subscriber_counts_every_message(system):
    with serving(system, Host()) as service, flowing(service, Job(300, topics=3, subscribers=2)) as flow:
        assert flow.subscriber.next_report()["taken"] == 600


def test_a_paced_job_gives_a_latency_for_each_message():
    with serving(OURS, Host()) as service:
        found = latencies(service, Job(20, rate=200))
    assert len(found) == 20 and found[0] > 0


def test_a_wrong_message_fails_the_run():
    with serving(OURS, Host()) as service, service.player("subscribe", Job(5)) as subscriber:
        subscriber.next_report()
        with blocking.connect(f"127.0.0.1:{service.port}") as client:
            client.publish("bench/0000", b"another")
        with pytest.raises(click.ClickException, match="damaged, repeated or out of order"):
            subscriber.next_report()


@pytest.mark.parametrize(("ours", "is_met"), [([1, 8, 9], True), ([1, 7, 9], False)])
def test_a_target_is_judged_by_the_medians(ours, is_met):
    assert report(ROWS["flood-1k"], {OURS: ours, ZEROMQ: [10, 10, 10], "NATS": [5, 5, 5]}) == is_met
