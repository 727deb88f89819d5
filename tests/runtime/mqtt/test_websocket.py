"""The WebSocket layer and its rule for origins, without sockets."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Ping, Pong, TextMessage

from pubsub_udp.runtime.mqtt.interfaces import LayerError
from pubsub_udp.runtime.mqtt.origins import OriginPolicy, parse_origin
from pubsub_udp.runtime.mqtt.websocket import MAX_REQUEST, WebSocketLayer
from tests.runtime.mqtt.clients import upgrade_request

CLOSED = OriginPolicy(frozenset(), has_keys=False, is_on_loopback=True)


def opened():
    layer = WebSocketLayer(CLOSED)
    layer.decode(upgrade_request())
    response = layer.encode(b"", False)
    assert response.startswith(b"HTTP/1.1 101") and b"Sec-WebSocket-Protocol: mqtt\r\n" in response
    return layer, Connection(ConnectionType.CLIENT)


def events(client, data):
    client.receive_data(data)
    return list(client.events())


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_frames_are_one_stream_however_they_are_cut(size):
    layer, client = WebSocketLayer(CLOSED), Connection(ConnectionType.CLIENT)
    frames = [
        BytesMessage(b"ab", message_finished=False),
        Ping(),
        BytesMessage(b"c"),
        BytesMessage(b"d" * 300),
    ]
    data = upgrade_request() + b"".join(map(client.send, frames))
    parts = [layer.decode(data[start : start + size]) for start in range(0, len(data), size)]
    assert b"".join(parts) == b"abc" + b"d" * 300


def test_only_the_latest_of_many_pings_is_answered():
    layer, client = opened()
    layer.decode(b"".join(client.send(Ping(b"%d" % number)) for number in range(1000)))
    assert events(client, layer.encode(b"x", False)) == [Pong(b"999"), BytesMessage(b"x")]


def test_data_before_a_close_frame_is_kept_and_the_close_is_answered():
    layer, client = opened()
    assert layer.decode(client.send(BytesMessage(b"last")) + client.send(CloseConnection(1000))) == b"last"
    assert layer.has_ended
    assert [each.code for each in events(client, layer.encode(b"late", True))] == [1000]


@pytest.mark.parametrize(
    ("frame", "words", "code"),
    [
        (Connection(ConnectionType.CLIENT).send(TextMessage("hello")), "binary frames", 1003),
        (b"\x82\x01x", "malformed", 1002),
    ],
    ids=["text", "unmasked"],
)
def test_a_wrong_frame_closes_with_its_code(frame, words, code):
    layer, client = opened()
    with pytest.raises(LayerError, match=words):
        layer.decode(frame)
    assert [each.code for each in events(client, layer.encode(b"", True))] == [code]


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", 400, "opens no WebSocket"),
        (b"\xff\xfe\r\n\r\n", 400, "opens no WebSocket"),
        (upgrade_request(host="caf\u00e9"), 400, "opens no WebSocket"),
        (upgrade_request(subprotocol="chat"), 400, "subprotocol mqtt"),
        (upgrade_request("https://site.example"), 403, "--mqtt-origin 'https://site.example'"),
        (b"GET /" + b"a" * MAX_REQUEST, 431, "too long"),
    ],
    ids=["plain", "garbage", "host", "subprotocol", "origin", "endless"],
)
def test_a_wrong_request_is_told_why(data, status, words):
    layer = WebSocketLayer(CLOSED)
    with pytest.raises(LayerError, match=words):
        layer.decode(data)
    response = layer.encode(b"", True).decode()
    assert response.startswith(f"HTTP/1.1 {status} ") and words in response


@given(st.integers(0, len(upgrade_request())), st.integers(0, 20), st.binary(max_size=30))
def test_a_damaged_request_or_frame_raises_nothing_else(position, length, noise):
    layer, request = WebSocketLayer(CLOSED), upgrade_request()
    with suppress(LayerError):
        layer.decode(request[:position] + noise + request[position + length :])
        layer.decode(noise)
    layer.encode(b"x", True)


@pytest.mark.parametrize(
    ("origin", "host", "changes", "is_allowed"),
    [
        ("http://localhost:8000", "localhost:8083", {}, False),
        ("null", "localhost:8083", {}, False),
        ("http://localhost:8083", "localhost:8083", {}, True),
        ("https://127.0.0.1", "127.0.0.1", {}, True),
        ("http://[::1]:8083", "[::1]:8083", {}, True),
        ("http://::1:8083", "::1:8083", {}, True),
        ("http://rebound.example:8083", "rebound.example:8083", {}, False),
        ("http://broker.example:8083", "broker.example:8083", {"is_on_loopback": False}, True),
        ("http://site.example", "broker.example:8083", {"is_on_loopback": False}, False),
        ("https://site.example", "localhost", {"allowed": {parse_origin("HTTPS://Site.example:443/")}}, True),
        ("http://site.example", "localhost", {"allowed": {"https://site.example"}}, False),
        ("http://site.example", "localhost", {"allowed": {"*"}}, True),
        ("http://site.example", "localhost", {"has_keys": True}, True),
        ("http://site.example", "localhost", {"has_keys": True, "allowed": {"http://a.example"}}, False),
    ],
)
def test_an_origin_is_allowed_by_the_list_the_keys_or_the_host(origin, host, changes, is_allowed):
    assert CLOSED._replace(**changes).allows(origin, host) == is_allowed
