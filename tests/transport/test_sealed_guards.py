"""Tests that a caller gains nothing by an odd, late or unauthenticated datagram."""

import pytest

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.errors import ProtocolViolation
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from pubsub_udp.transport import inbound, noise
from pubsub_udp.wire.datagram import PLAIN_HEAD, Packet, encode_plain
from pubsub_udp.wire.handshake import NO_COOKIE, cookie_of
from pubsub_udp.wire.header import DEFAULT_PORT, WINDOWED, Kind
from pubsub_udp.wire.runs import encode_run
from tests.inspection import clients_of
from tests.keys import MASTER, key
from tests.traffic import Wiretap

KEYS = Keyring([MASTER])


def is_rts_with_cookie(sent):
    return sent.data[0] == WINDOWED | Kind.RTS and cookie_of(sent.data[PLAIN_HEAD.size :]) != NO_COOKIE


def test_an_invalid_ephemeral_key_opens_no_unsealed_connection(monkeypatch):
    def write_with_a_zero_key(self, payload):
        digest, _, cipher = self._mix(bytes(32), None)
        return bytes(32) + cipher.encrypt(bytes(12), payload, digest)

    write = noise.NoiseHandshake.write
    monkeypatch.setattr(
        noise.NoiseHandshake,
        "write",
        lambda self, payload: (write_with_a_zero_key if self._is_initiator else write)(self, payload),
    )
    world = World(keys=KEYS)
    world.client("c", secret=MASTER.secret)
    world.run_for(0.1)
    assert not world.broker.listener.peers and not clients_of(world.broker)


def test_a_refused_rts_is_refused_again_when_it_is_replayed():
    world = World(keys=KEYS, max_clients=1)
    first = world.client("first", secret=MASTER.secret)
    world.run_for(0.1)
    tap, second = Wiretap(world), world.client("second", secret=MASTER.secret)
    world.run_for(0.1)
    world.kill(second.host), first.close()
    refused = next(filter(is_rts_with_cookie, tap))
    world.inject(refused.data, refused.source, refused.destination)
    world.run_for(0.1)
    assert not clients_of(world.broker)


def test_callers_without_a_key_do_not_use_up_the_rate_of_handshakes():
    world = World(keys=KEYS, handshake_rate=2)
    for number in range(6):
        world.client(f"c{number}", secret=key("other").secret if number % 2 else None)
    world.run_for(0.05)
    client = world.client("good", secret=MASTER.secret)
    world.run_until(lambda: client.node.is_connected, within=0.1)


@pytest.mark.parametrize("keys", [None, KEYS])
def test_a_late_rts_does_not_end_a_later_link(keys):
    overlay = Overlay([("b", "a")], keys=keys)
    tap = Wiretap(overlay, is_rts_with_cookie, times=7)
    overlay.settle()
    links, late = list(overlay.brokers["a"].links.up), tap.lost[0]
    overlay.inject(late.data, late.source, late.destination)
    overlay.run_for(0.1)
    assert list(overlay.brokers["a"].links.up) == links


def test_a_reset_that_meets_a_closed_port_does_not_end_a_link():
    overlay = Overlay([("b", "a")], keys=KEYS)
    overlay.settle()
    broker = overlay.brokers["b"]
    (link,) = broker.links.up
    tap = Wiretap(overlay)
    overlay.inject(encode_plain(Kind.HEARTBEAT, 0, link.connection.id, 1, 0), ("x", 1), ("b", DEFAULT_PORT))
    overlay.run_for(0.01)
    (reset,) = [sent.data for sent in tap if sent.destination == ("x", 1)]
    broker.unreachable(reset, overlay.now)
    assert list(broker.links.up) == [link]


def test_an_unproved_refusal_by_one_member_of_a_ring_does_not_stop_a_client():
    user = key("user", subscribe=("#",))
    overlay = Overlay([("b", "a"), ("c", "a")], keys=Keyring([MASTER, user]), routing="ring")
    overlay.settle()
    overlay.brokers["c"].set_keys(KEYS, overlay.now)
    client = overlay.client("u", "a", secret=user.secret)
    reader = client.subscribe("#", wait=False)
    overlay.run_for(1)
    assert client.node.failure is None and "does not know this key" in client.node.why_silent()
    overlay.brokers["c"].set_keys(Keyring([MASTER, user]), overlay.now)
    overlay.run_until(lambda: reader.is_answered, within=3)


def test_a_record_cannot_come_in_crumbs():
    receiver = inbound.Inbound(lambda channel, limit: None)
    with pytest.raises(ProtocolViolation, match="too many pieces"):
        for offset in range(0, 10_000, 2):
            receiver.accept(Packet(Kind.PUBLICATION, 1, 0, 0, 0, offset, 10_000, b"x"), 0, 0, [])


@pytest.mark.plain_only
def test_the_ended_channels_that_are_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(inbound, "MAX_CHANNELS", 10)
    receiver = inbound.Inbound(lambda channel, limit: None)
    with pytest.raises(ProtocolViolation, match="channels"):
        for channel in range(1, 100, 2):
            receiver.accept(Packet(Kind.END, channel, 0, 0, 0, 0, 0, b""), 0, 0, [])


@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_run_is_judged_by_its_own_connections_key_whatever_it_is_read_with(is_sealed):
    world = World(keys=KEYS)
    for name in ("other", "victim"):
        world.client(name, secret=MASTER.secret)
    world.run_for(0.1)
    listener = world.broker.listener
    other, victim = (peer.connection for peer in listener.peers.values())
    cipher, piece_size = (other.ciphers.receiving, 84) if is_sealed else (None, 100)
    piece = Packet(Kind.PUBLICATION, 1, 0, 0, 0, 0, 1000, bytes(2 * piece_size))
    opener = encode_run(other.id if is_sealed else 12345, 500, piece, piece_size, cipher)
    received = victim.received.received
    listener.receive(
        opener + encode_run(victim.id, 500, piece, piece_size, cipher), 145, victim.path, world.now
    )
    assert (victim.received.received, listener.drops.malformed) == (received, 2)
