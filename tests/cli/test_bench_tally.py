import pytest

from pubsub_udp.cli.load.payloads import Payloads
from pubsub_udp.cli.load.plan import Plan
from pubsub_udp.cli.load.report import summarise
from pubsub_udp.cli.load.tally import Tally

PLAN = Plan("r", False, 100_000, size=40, publishers=2, subscribers=1, topics=2, rate=None, overflow="wait")
make = Payloads(PLAN).make


def topic_of(number):
    return f"r/{number // 2 % 2 + 1}"


def counts(*messages):
    tally = Tally(PLAN)
    for topic, payload in messages:
        tally.take(topic, payload, 1.0)
    return tally.delivered, tally.disordered, tally.damaged


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [([3, 2, 1, 0, 4], (5, 0, 0)), ([0, 8], (2, 0, 0)), ([0, 0], (1, 1, 0)), ([4, 0], (1, 1, 0))],
    ids=["streams interleave", "a gap", "twice", "late"],
)
def test_order_counts_within_a_stream(numbers, expected):
    assert counts(*((topic_of(number), make(number, 0.5)) for number in numbers)) == expected


@pytest.mark.parametrize(
    "message",
    [
        ("r/2", make(0, 0)),
        ("r/1", make(0, 0)[:-1]),
        ("r/1", make(0, 0)[:-1] + b"!"),
        ("r/1", make(0, 0)[:16] + make(4, 0)[16:]),
        ("r/1", make(PLAN.messages, 0)),
        ("r/1", make(0, 2.0)),
        ("r/1", b""),
    ],
    ids=["other topic", "short", "changed", "another's body", "never sent", "from the future", "empty"],
)
def test_wrong_content_is_found(message):
    assert counts(message) == (0, 0, 1)


def test_percentiles_are_within_a_percent_from_few_counters():
    tally, now = Tally(PLAN), 10.0
    for number in range(PLAN.messages):
        tally.take(topic_of(number), make(number, now - (number + 1) / 1e5), now)
    result = tally.result() | {"gap_reasons": []}
    report = summarise(PLAN, now - 2, [{"last_at": now - 1}], [result])
    exact = {"p50": 500, "p90": 900, "p99": 990, "p99.9": 999, "max": 1000}
    assert report["latency_ms"] == pytest.approx(exact, rel=0.01)
    assert len(result["latencies"][0]) < 1000
    assert (report["confirmed"]["mb_per_s"], report["delivered"]["messages_per_s"]) == (4, 50_000)
