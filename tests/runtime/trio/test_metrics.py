"""`name[]` selects metrics, and a scrape goes through large tables a slice at a time."""

from itertools import combinations
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

import pubsub_udp
from pubsub_udp.runtime.metric_families import MAX_SERIES, measure
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from tests.inspection import create_topics


async def scrape(broker, *names):
    """Return the names of the samples."""

    def fetch():
        url = f"http://{broker.metrics_address}/metrics?{urlencode([('name[]', each) for each in names])}"
        with build_opener(ProxyHandler({})).open(url) as response:
            return response.read().decode()

    families = text_string_to_metric_families(await trio.to_thread.run_sync(fetch))
    return {sample.name for family in families for sample in family.samples}


def measured(broker, now, is_wanted=lambda name: True):
    """Return the steps of work, and the samples."""
    work, steps = measure(broker, is_wanted, now), []
    with pytest.raises(StopIteration) as end:
        while True:
            steps.append(next(work))
    samples = (sample for metric in end.value.value for sample in metric.samples)
    return steps, {(each.name[len("pubsub_udp_") :], *each.labels.values()): each.value for each in samples}


@pytest.mark.parametrize("routing", ["advertise", "ring"])
async def test_every_metric_can_be_selected_alone_or_with_others(routing, tmp_path):
    options = {"metrics": "127.0.0.1:0", "routing": routing, "store": tmp_path}
    async with pubsub_udp.Broker("127.0.0.1:0", **options) as broker, pubsub_udp.connect(broker) as client:
        await client.subscribe("t", durable="d")
        names = sorted(await scrape(broker))
        assert {"pubsub_udp_topics", "pubsub_udp_durable_unread", "pubsub_udp_limit_met_total"} < set(names)
        for selection in [*combinations(names, 1), names[::2], names[1::3], names]:
            assert await scrape(broker, *selection) == set(selection)
        assert await scrape(broker, "pubsub_udp_requests", "unknown") == {"pubsub_udp_requests_total"}
        assert await scrape(broker, "unknown") == set()


def test_a_scrape_reads_many_topics_in_small_steps_and_keeps_the_busiest():
    world = World()
    publisher = world.client("p")
    create_topics(world.broker, ["t0"])
    for number in range(1, 3 * MAX_SERIES):
        publisher.publish(f"t{number}", [b""] * (1 + number // MAX_SERIES + number % 2))
    world.run_until(lambda: publisher.is_flushed)
    steps, samples = measured(world.broker, world.now)
    assert len(steps) >= 3 * MAX_SERIES and samples["topics",] == 3 * MAX_SERIES
    busiest = sorted(value for key, value in samples.items() if key[0] == "topic_published_total")
    assert busiest == [3] * (MAX_SERIES // 2) + [4] * (MAX_SERIES // 2)
    steps, samples = measured(world.broker, world.now, "pubsub_udp_topics".__eq__)
    assert not steps and samples["topics",] == 3 * MAX_SERIES


@pytest.mark.parametrize("routing", ["advertise", "flood", "rendezvous", "ring"])
def test_the_metrics_agree_with_the_status(routing):
    overlay = Overlay([("b", "a")], routing=routing, stores=True)
    overlay.settle()
    for number, broker in enumerate("abab"):
        client = overlay.client(f"c{number}", broker)
        client.subscribe(f"t{number}", "all/#", durable=f"d{number}")
        client.subscribe("$trace")
        client.publish(f"all/{number}", [b""])
    overlay.run_for(2)
    for name, broker in overlay.brokers.items():
        status, (_, samples) = overlay.status(name), measured(broker, overlay.now)
        assert samples["subscriptions",] == len(status["subscriptions"]) > 0
        assert samples["clients", "present"] == len(status["clients"])
        assert samples["durable_subscriptions",] == len(status["durable"])
        if routing == "ring":
            assert samples["ring_backed_up_topics",] == len(status["ring"]["backed_up"])
