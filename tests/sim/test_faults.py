from itertools import groupby
from random import Random

import pytest

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.sim.faults import Faults, FaultyLink
from tests.traffic import Wiretap, numbered, pair


def carry(faults, count=20_000, interval=0.0001, size=100):
    link = FaultyLink(faults, Random(1))
    return link, [link.arrivals(size, position * interval) for position in range(count)]


@pytest.mark.parametrize(("burst", "mean_run"), [(1, 1 / 0.9), (5, 5)])
def test_loss_has_the_rate_and_burst_length_asked_for(burst, mean_run):
    link, fates = carry(Faults(loss=0.1, burst=burst))
    runs = [len(list(run)) for arrived, run in groupby(fates, bool) if not arrived]
    assert sum(runs) == link.counts.dropped == pytest.approx(2000, rel=0.15)
    assert sum(runs) / len(runs) == pytest.approx(mean_run, rel=0.15)


def test_duplicates_are_counted():
    link, fates = carry(Faults(duplicate=0.05))
    assert sum(len(fate) == 2 for fate in fates) == link.counts.duplicated == pytest.approx(1000, rel=0.15)


def test_jitter_keeps_the_order_and_reordering_does_not():
    jittered = carry(Faults(delay=0.02, jitter=0.01))[1]
    reordered = carry(Faults(reorder=0.1))[1]
    assert jittered == sorted(jittered)
    assert reordered != sorted(reordered)


def test_a_bottleneck_passes_its_rate_and_drops_the_rest():
    fates = carry(Faults(bandwidth=1e6), count=10_000, interval=0.001, size=1222)[1]
    assert sum(map(len, fates)) == pytest.approx(100 * 10.1, abs=2)


@pytest.mark.parametrize(
    "values", [{"loss": 1.1}, {"delay": -1}, {"burst": 0.5}, {"bandwidth": 0}, {"loss": 0.9, "burst": 2}]
)
def test_impossible_faults_are_refused(values):
    with pytest.raises(InvalidArgument):
        Faults(**values)


def test_a_seed_replays_exactly():
    def traffic(seed):
        world, publisher, reader = pair(seed, Faults(delay=0.01, loss=0.2, duplicate=0.1, reorder=0.1))
        tap = Wiretap(world)
        publisher.publish("t", numbered(500, 200))
        world.run_until(lambda: len(reader.messages) == 500)
        return list(tap)

    assert traffic(1) == traffic(1) != traffic(2)
