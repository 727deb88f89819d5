"""An edge broker and its hub as real processes, each with a store."""

import signal

from pubsub_udp import blocking
from tests.cli.test_networks import await_links, status
from tests.processes import wait_for


def test_what_an_edge_confirms_alone_reaches_the_hub_after_both_were_killed(cli, tmp_path):
    def start(name, *flags, **options):
        return cli.broker("--name", name, "--store", str(tmp_path / name), *flags, **options)

    hub = start("hub")
    edge = start("edge", "--peer", hub.address)
    await_links(1, hub, edge)
    with blocking.connect(hub.address) as client:
        client.subscribe("sensors/#", durable="archive")
    hub.signal(signal.SIGKILL).wait()
    readings = [b"%d" % number for number in range(50)]
    with blocking.connect(edge.address) as client:
        for reading in readings:
            client.publish("sensors/a", reading)
    edge.signal(signal.SIGKILL).wait()

    edge = start("edge", "--peer", hub.address)
    (waiting,) = status(edge)["network"]["backlogs"]
    assert (waiting["peer"], waiting["topics"], waiting["messages"]) == ("hub", 1, 50)
    hub, gaps = start("hub", listen=hub.address), []
    with blocking.connect(hub.address) as client:
        subscription = client.subscribe("sensors/#", durable="archive", on_gap=gaps.append)
        assert [next(subscription).payload for _ in readings] == readings
        wait_for(lambda: not status(edge)["network"]["backlogs"], "the backlog to be gone")
    assert not gaps

    hub.signal(signal.SIGKILL).wait()
    cli.run("pub", "sensors/a", "late", "-b", edge.address)
    assert b"backlog for hub (away for " in cli.run("status", "-b", edge.address).stdout
    assert b"gave up hub" in cli.run("evict", "--peer", "hub", "-b", edge.address).stderr
    assert not status(edge)["network"]["backlogs"]
    assert b"no peer named 'hub' is cut off" in cli.run("evict", "--peer", "hub", "-b", edge.address).stderr
