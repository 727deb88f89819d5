"""The benchmark's machinery, on small jobs. Nothing here depends on speed."""

from math import inf
from pathlib import Path

import click
import pytest

from pubsub_udp import blocking
from tools.bench.__main__ import report
from tools.bench.delay_line import Direction
from tools.bench.job import Job, Link
from tools.bench.mqtt_rows import MQTT_ROWS
from tools.bench.outage import METERED_KILLED, OURS_KILLED
from tools.bench.processes import Host
from tools.bench.reading_rows import READING_ROWS
from tools.bench.readings import FEWEST_READINGS, SECONDS, Outcome, outcome
from tools.bench.rows import ROWS
from tools.bench.runs import (
    METERED_SEALED,
    MOSQUITTO,
    OUR_MQTT,
    OURS,
    SEALED,
    ZENOH_QUIC,
    ZEROMQ,
    flowing,
    free_port,
    latencies,
    serving,
)


@pytest.mark.parametrize("system", [SEALED, ZEROMQ])
def test_every_subscriber_counts_every_message(system):
    with serving(system, Host()) as service, flowing(service, Job(300, topics=3, subscribers=2)) as flow:
        assert flow.subscriber.next_report()["taken"] == 600


@pytest.mark.parametrize("system", [OURS, METERED_SEALED, ZENOH_QUIC])
def test_a_paced_job_gives_a_latency_for_each_message(system):
    with serving(system, Host()) as service:
        found = latencies(service, Job(20, rate=200))
    assert len(found) == 20 and found[0] > 0


def test_a_wrong_message_fails_the_run():
    with serving(OURS, Host()) as service, service.worker("subscribe", Job(5)) as subscriber:
        subscriber.next_report()
        with blocking.connect(f"127.0.0.1:{service.port}") as client:
            client.publish("bench/0000", b"another")
        with pytest.raises(click.ClickException, match="damaged, repeated or out of order"):
            subscriber.next_report()


@pytest.mark.parametrize(("ours", "is_met"), [([1, 10, 11], True), ([1, 9, 19], False)])
def test_a_target_is_judged_by_the_medians(ours, is_met):
    assert report(ROWS["flood-1k"], {OURS: ours, ZEROMQ: [10, 10, 10], "NATS": [5, 5, 5]}) == is_met


def test_one_run_that_loses_a_reading_in_an_outage_misses_the_target():
    results = {f"{OURS_KILLED} lost": [0, 0, 0], f"{METERED_KILLED} lost": [0, 0, 0]}
    assert report(MQTT_ROWS["bridge-outage"], results)
    assert not report(MQTT_ROWS["bridge-outage"], results | {f"{OURS_KILLED} lost": [0, 1, 0]})


def lost_packets(seed, is_losing=True):
    direction = Direction(Link(0.1, loss=0.2, burst=3), seed)
    direction.is_losing = is_losing
    for number in range(200):
        direction.enter(b"\x45" + bytes([number]) * 59, now=number)
    assert direction.entered == [(number, 60) for number in range(200)]
    return set(range(200)) - {packet[1] for _, packet in direction.under_way}


def test_the_delay_line_counts_lost_packets_and_loses_by_its_seed():
    assert lost_packets("1") == lost_packets("1") != lost_packets("2")
    assert not lost_packets("1", is_losing=False)


def test_a_cut_delay_line_passes_nothing():
    direction = Direction(Link(0.1), "1")
    direction.is_cut = True
    direction.enter(b"\x45" + bytes(59), now=0)
    assert direction.entered and not direction.under_way


def test_the_delay_line_ignores_ipv6():
    direction = Direction(Link(0.1), "1")
    direction.enter(b"\x60" + bytes(47), now=0)
    assert not direction.entered and not direction.under_way


def test_only_the_measured_readings_count_and_every_byte_of_their_periods():
    entered = [(-1, 1000), (0, 50), (10, 70), (15, 30), (20, 70), (29, 30), (30, 70)]
    found = outcome(range(1, 3), [0, 10, 20, 30], [9, 10.25, 20.5], entered)
    assert found == Outcome(median=500, p99=500, bytes_each=100, bytes_to_connect=1050)


def test_a_system_that_owes_a_reading_has_no_figures():
    assert outcome(range(1, 3), [0, 10, 20, 30], [1, 11], [(10, 70)]) == Outcome(inf, inf, inf, inf)


def test_a_peer_that_did_not_finish_is_shown_and_wins_us_no_target(capsys):
    row = READING_ROWS["bursts"]
    outcomes = {trial: Outcome(50, 500, 200, 0) for trial in row.trials}
    outcomes |= {trial: Outcome() for trial in row.trials if trial.system == MOSQUITTO}
    assert not report(row, {name: [figure] for name, figure in row.figures(outcomes).items()})
    output = capsys.readouterr().out
    assert "1 of 1 did not finish" in output
    assert "MISSED: pubsub-udp bytes / Mosquitto bytes is unknown" in output


def test_a_full_run_has_enough_readings_for_each_p99():
    trials = [trial for row in READING_ROWS.values() if "p99" in row.shown for trial in row.trials]
    assert min(len(trial.measured(SECONDS)) for trial in trials) >= FEWEST_READINGS


def test_a_brokers_port_goes_to_no_other_broker_and_to_no_client():
    ports = [free_port() for _ in range(500)]
    assert len({*ports, *(port + 1 for port in ports)}) == 1000
    assert max(ports) + 1 < 32_768  # Linux takes a client's port from here upwards.


def test_idle_mqtt_clients_free_their_ports_when_they_end():
    def sockets_towards(port):
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        return sum(row[2] == f"0100007F:{port:04X}" for row in rows)

    with serving(OUR_MQTT, Host()) as service:
        with service.worker("idle", Job(5, rate=100)) as crowd:
            crowd.next_report()
            assert sockets_towards(service.port) > 0
        assert sockets_towards(service.port) == 0
