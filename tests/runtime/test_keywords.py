"""Absurd values for the keywords of `connect` and `Broker` are refused by name, or they work."""

import inspect
import json
import math

import pytest

import pubsub_udp
from pubsub_udp.runtime.config import KEYWORDS
from pubsub_udp.runtime.key_files import read_keyring
from tests.runtime.clients import every_client

NEVER_RIGHT = {
    "nan": math.nan,
    "-inf": -math.inf,
    "-100": -100,
    "huge": 10**5000,
    "a huge list": [10**5000],
    "an object": object(),
}
absurd_values = pytest.mark.parametrize("value", NEVER_RIGHT.values(), ids=NEVER_RIGHT)


def is_one_short_line(error):
    return len(str(error)) < 200 and "\n" not in str(error)


@absurd_values
@every_client
async def test_connect_refuses_an_absurd_value_of_any_keyword(api, broker, value):
    for keyword in inspect.signature(pubsub_udp.connect).parameters:
        with pytest.raises(pubsub_udp.InvalidArgument) as refusal:
            async with api.connect(**{"broker": broker.address, "will_topic": "w", keyword: value}):
                pass
        assert is_one_short_line(refusal.value)


@absurd_values
def test_a_broker_refuses_an_absurd_value_of_any_keyword_by_name(value):
    for keyword in [*KEYWORDS, "config"]:
        with pytest.raises(pubsub_udp.InvalidArgument, match=keyword) as refusal:
            pubsub_udp.Broker(**{keyword: value})
        assert is_one_short_line(refusal.value)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("timeout", "10"),
        ("keepalive", None),
        ("keepalive", math.inf),
        ("mtu", 1200.5),
        ("pcap", 1),
        ("key_file", "a\0b"),
        ("classic", "no"),
        ("wait", "no"),
        ("on_state", pubsub_udp.Client.flush),
        ("on_ack", pubsub_udp.Client.flush),
    ],
)
@every_client
async def test_connect_names_a_keyword_of_the_wrong_type(api, broker, keyword, value):
    with pytest.raises(pubsub_udp.InvalidArgument, match=keyword):
        async with api.connect(broker.address, **{keyword: value}):
            pass


@pytest.mark.parametrize("timeout", [None, math.inf])
@every_client
async def test_a_client_can_do_without_a_timeout(api, broker, timeout):
    async with api.connect(broker.address, timeout=timeout) as client:
        await client.publish("t", "x")
        await client.flush()
        assert await client.topics() == ["t"]


@every_client
async def test_infinity_lifts_a_limit_and_the_status_is_still_json(api, tmp_path):
    limits = dict.fromkeys(["grace", "durable_expiry", "handshake_rate", "max_topics"], math.inf)
    async with (
        api.Broker("127.0.0.1:0", store=tmp_path, queue_bytes=1e9, **limits) as broker,
        api.connect(broker) as client,
        await client.subscribe("t", durable="d") as subscription,
    ):
        await client.publish("t", "x")
        assert (await anext(subscription)).payload == b"x"
        assert json.dumps(await client.status(), allow_nan=False)


@pytest.mark.parametrize(
    "line", ["admin = " + "9" * 5000, "secret = 0x" + "f" * 5000, "name = nan", "publish = [[1]]"], ids=len
)
def test_an_absurd_value_in_a_key_file_is_one_line_that_names_the_file(tmp_path, line):
    (tmp_path / "a.key").write_text(f"[[key]]\n{line}\n")
    with pytest.raises(pubsub_udp.ConfigError, match=r"a\.key") as refusal:
        read_keyring(tmp_path / "a.key")
    assert is_one_short_line(str(refusal.value).replace(str(tmp_path), ""))
