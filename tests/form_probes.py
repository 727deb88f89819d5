"""Prints what the core does, as JSON, so that `test_forms.py` can compare the two forms in two processes."""

import hashlib
import inspect
import json
import math
import sys
from enum import StrEnum
from fractions import Fraction
from functools import partial
from unittest.mock import patch

import numpy as np
import trio

import pubsub_udp
from pubsub_udp import compiled
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.sim.hunt import trial
from pubsub_udp.sim.overlay import Overlay

TEXTS = ["", "t", "a/#", "\ud800", StrEnum("Name", "t").t, b"t", bytearray(b"t")]
NUMBERS = [
    True,
    0,
    -1,
    2,
    2.5,
    math.inf,
    math.nan,
    1 << 70,
    np.int64(2),
    np.float64(2.5),
    np.float32(2.5),
    Fraction(5, 2),
]
ODD_VALUES = [None, Ellipsis, [], ["t"], [7], {"a": 1}, {1: 2}, *TEXTS, *NUMBERS]
CALLS = {
    "publish": {"topic": "t", "payload": b"x"},
    "publish_nowait": {"topic": "t", "payload": b"x"},
    "subscribe": {"pattern": "t"},
    "advertise": {"topic": "t"},
    "create_topic": {"name": "t"},
    "drop_topic": {"name": "t"},
    "request": {"name": "c"},
}
KEYWORDS_OF_CONNECT = ["name", "mtu", "keepalive", "nice", "will_topic", "receive_buffer", "offload"]
# Without the second keyword, the first would be refused whatever its value.
COMPANIONS = {
    "expiry": {"durable": "d"},
    "max_deliveries": {"group": "g", "ack": "manual", "dead_letter": "dead"},
    "dead_letter": {"group": "g", "ack": "manual"},
    "order": {"group": "g"},
    "max_unacked": {"group": "g"},
    "ack_timeout": {"group": "g"},
}


def runs(*seeds):
    """Return a digest of each seed's datagrams and their times.

    Keys differ in each run, so sizes stand in.
    """

    def digest_of(seed):
        class Watched(Overlay):
            def _send(self, source, transmit):
                data = len(transmit.data) if each.plan.is_sealed else transmit.data
                digest.update(repr((float(self.now), source, transmit.path, data)).encode())
                super()._send(source, transmit)

        each, digest = trial.Trial(seed), hashlib.sha256()
        with patch.object(trial, "Overlay", Watched):
            each.run()
        return [each.plan.shape, each.plan.is_sealed, list(each.features), digest.hexdigest()]

    return {seed: digest_of(int(seed)) for seed in seeds}


async def exchange(settings=(), keywords=(), call=None, arguments=()):
    """Make the call, and then pass a message, which fails if the core has kept a value of a wrong type."""
    async with (
        pubsub_udp.Broker("127.0.0.1:0", **dict(settings)) as broker,
        pubsub_udp.connect(broker, **{"name": "c", **dict(keywords)}) as client,
    ):
        subscription = await client.subscribe("last")
        await client.advertise("advertised", "x > 0")
        if call:
            result = getattr(client, call)(**dict(arguments))
            await (result if inspect.isawaitable(result) else trio.lowlevel.checkpoint())
        await client.publish("last", b"x" * 3000)
        await anext(subscription)


async def outcome_of(job):
    try:
        await job()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


def errors():
    """Return what each odd value gives for each argument that reaches the core."""
    jobs = {}
    for call, usual in CALLS.items():
        for name in list(inspect.signature(getattr(pubsub_udp.Client, call)).parameters)[1:]:
            for value in ODD_VALUES:
                arguments = usual | COMPANIONS.get(name, {}) | {name: value}
                jobs[f"{call}({name}={value!r})"] = partial(exchange, (), (), call, arguments)
    for value in ODD_VALUES:
        arguments = {"topic": "advertised", "payload": b"", "attributes": {"x": value}}
        jobs[f"publish(x={value!r})"] = partial(exchange, (), (), "publish", arguments)
    for name in KEYWORDS_OF_CONNECT:
        for value in ODD_VALUES:
            jobs[f"connect({name}={value!r})"] = partial(exchange, (), {name: value})
    for name, default in vars(BrokerSettings()).items():
        for value in [] if isinstance(default, str) else [1000, 1e6, 1e6 + 0.5, math.inf, np.float64(1e6)]:
            jobs[f"Broker({name}={value!r})"] = partial(exchange, {name: value})

    async def run_all():
        return {title: await outcome_of(job) for title, job in jobs.items()}

    return trio.run(run_all)


if __name__ == "__main__":
    assert compiled.is_in_use() == (compiled.wanted_form() == compiled.COMPILED)
    print(json.dumps({"runs": runs, "errors": errors}[sys.argv[1]](*sys.argv[2:])))
