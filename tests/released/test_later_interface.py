"""The asyncio client, and the output of spools, groups, MQTT and edges, keep all that their listings have."""

import asyncio
import inspect
import json
import shutil
from pathlib import Path

from pubsub_udp import aio, blocking
from tests.broker.frontends.mqtt.sites import Site, gaps_of
from tests.processes import PATIENCE, wait_for
from tests.released.listings import check
from tests.released.test_api import of_class, of_function
from tests.released.test_cli import of_broker, of_lines


async def of_asyncio():
    async with aio.Broker("127.0.0.1:0") as broker, aio.connect(broker.address) as client:
        instances = {aio.Broker: broker, aio.Client: client, aio.Subscription: await client.subscribe("t")}
    facts = []
    for name in aio.__all__:
        path, thing = f"pubsub_udp.aio.{name}", getattr(aio, name)
        facts += (
            of_class(path, thing, instances[thing]) if inspect.isclass(thing) else of_function(path, thing)
        )
    return facts


def of_spool(cli, folder):
    shutil.copytree(Path(__file__).with_name("spool_v1"), folder)
    for name, flag in (("waiting", "--json"), ("set_aside", "--json"), ("set_aside", "--set-aside")):
        yield from of_lines(f"spool {flag}", cli.run("spool", folder / name, flag).stdout)


def of_edge(cli, folder):
    """It has a group, an MQTT listener, and a backlog for a peer that has died."""
    hub = cli.broker("--name=hub", "--store", folder / "hub")
    flags = "--name=edge", "--mqtt=127.0.0.1:0", "--metrics=127.0.0.1:0", "--peer", hub.address
    edge = cli.broker(*flags, "--store", folder / "edge")
    with blocking.connect(edge.address) as client:
        wait_for(lambda: client.status()["network"]["links"], "a link")
        assert cli.run("sub", "#", "--durable=archive", "-W0", "-b", hub.address).returncode == 0
        hub.process.kill()
        jobs = client.subscribe("jobs", group="g", ack="manual", dead_letter="failed", max_deliveries=1)
        failed = client.subscribe("failed")
        client.publish("jobs", b"x")
        jobs.receive(PATIENCE).nak()
        client.publish("jobs", b"next")
        jobs.receive(PATIENCE).ack()
        yield from (f"a dead letter: {name}" for name in failed.receive(PATIENCE).attributes)
        wait_for(lambda: client.status()["network"]["backlogs"], "a backlog")
        facts = list(of_broker(cli, edge))
    yield from (
        each
        for each in facts
        if any(part in each for part in ("mqtt", "groups", "backlogs[]", "backlog_messages by"))
    )


def of_mqtt_gap():
    site = Site()
    service = site.listener(maximum_packet_size=200)
    site.publish(site.device(), "t/a", bytes(1000))
    return of_lines("MQTT's $gaps", json.dumps(gaps_of(service)[0]))


def test_the_asyncio_api_is_as_listed():
    check("api_asyncio.txt", asyncio.run(of_asyncio()))


def test_the_keys_of_real_output_are_as_listed(cli, tmp_path):
    facts = [*of_spool(cli, tmp_path / "spool"), *of_edge(cli, tmp_path), *of_mqtt_gap()]
    check("cli_later_output.txt", facts)
