"""A little of what `make fuzz` does at length, so that the targets keep working."""

from random import Random

import pytest

from tools.fuzz.targets import TARGETS


@pytest.mark.parametrize(
    ("name", "count"),
    [("datagrams", 3000), ("filters", 3000), ("nodes", 80), ("mqtt", 300), ("pcap", 25), ("pcapng", 25)],
)
def test_damaged_input_raises_nothing_unforeseen(name, count):
    target, make_seeds = TARGETS[name]
    random, seeds = Random(name), [seed for seed in make_seeds() if len(seed) > 1]
    assert len(seeds) >= 3
    for _ in range(count):
        data = bytearray(random.choice(seeds))
        for _ in range(random.randrange(4)):
            data[random.randrange(min(len(data), random.choice([60, 4000])))] = random.choice(
                [0, 255, random.randrange(256)]
            )
        target(bytes(data))
