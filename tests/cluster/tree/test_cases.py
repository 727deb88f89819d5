"""Plays the worked examples of `cases.json` on real brokers."""

import json
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest
import trio

import pubsub_udp
from pubsub_udp.matching.filter_syntax import parse_filter

CASES = json.loads((Path(__file__).parent / "cases.json").read_text())["cases"]


def crossings(brokers):
    return {
        f"{name}>{peer['name']}": peer["publications_sent"]
        for name, broker in brokers.items()
        for peer in broker.status()["peers"]
    }


def take_all(subscription):
    messages = []
    with suppress(trio.WouldBlock):
        while True:
            messages.append(subscription.receive_nowait())
    return messages


async def start_brokers(stack, case, covering):
    brokers = {}
    for name in dict.fromkeys(name for link in case["links"] for name in link):
        linked = [other for link in case["links"] if name in link for other in link]
        options = {
            "routing": case["routing"],
            "no_covering": not covering,
            "rendezvous": case.get("rendezvous"),
        }
        peers = [brokers[other].address for other in linked if other in brokers]
        brokers[name] = await stack.enter_async_context(
            pubsub_udp.Broker("127.0.0.1:0", name=name, peers=peers, **options)
        )
    while any(len(each.status()["network"]["brokers"]) < len(brokers) for each in brokers.values()):
        await trio.sleep(0.01)
    return brokers


@pytest.mark.parametrize(
    ("case", "covering"),
    [pytest.param(case, each, id=f"{case['name']}-{each}") for case in CASES for each in case["covering"]],
)
async def test_tables_hops_and_receivers_are_the_known_ones(case, covering):
    with trio.fail_after(60):
        async with AsyncExitStack() as stack:
            brokers = await start_brokers(stack, case, covering)
            people = case["publishers"] | case["subscribers"]
            clients = {
                name: await stack.enter_async_context(
                    pubsub_udp.connect(brokers[each["at"]].address, name=name)
                )
                for name, each in people.items()
            }
            for name, publisher in case["publishers"].items():
                if publisher["filter"]:
                    await clients[name].advertise("t", publisher["filter"])
            subscriptions = {
                name: await clients[name].subscribe("t", where=each["filter"])
                for name, each in case["subscribers"].items()
            }

            for table in {"advertisements", "subscriptions"} & set(case):
                for name, rows in case[table].items():
                    found = [(row["filter"], row["via"]) for row in brokers[name].status()[table]]
                    expected = [(str(parse_filter(people[who]["filter"])), via) for who, via in rows]
                    assert sorted(found) == sorted(expected), (table, name)

            for publication in case["publications"]:
                await check_publication(publication, clients[publication["by"]], brokers, subscriptions)
            if "bloom_links" in case:
                bloom = brokers[case["rendezvous"]].status()["network"]["bloom"]
                assert bloom["last_links"] == sorted(case["bloom_links"])
                assert 0 < bloom["false_positive_rate"] < 0.02


async def check_publication(publication, publisher, brokers, subscriptions):
    before = crossings(brokers)
    if publication.get("refused"):
        with pytest.raises(pubsub_udp.NotAdvertised):
            await publisher.publish("t", b"x", attributes=publication["attributes"])
        return
    await publisher.publish("t", b"x", attributes=publication["attributes"])
    await publisher.flush()
    hops = [hop for hop, count in crossings(brokers).items() for _ in range(count - before[hop])]
    wasted = sum(broker.status()["network"]["wasted"] for broker in brokers.values())
    extra = set(hops) - set(publication["hops"])  # only a Bloom filter's false positive may add a hop
    assert sorted(set(hops) - extra) == sorted(publication["hops"]) and len(hops) == len(set(hops))
    assert not extra or ("bloom" in brokers[hops[0].split(">")[0]].status()["network"] and wasted)
    while any(client["queued_bytes"] for each in brokers.values() for client in each.status()["clients"]):
        await trio.sleep(0.005)
    received = [name for name, each in subscriptions.items() for _ in take_all(each)]
    assert sorted(received) == publication["received_by"]
