"""The capabilities brought new fields, bodies and names. Their golden values are lines of wire_v1.txt too."""

from types import SimpleNamespace

import pytest

from pubsub_udp.broker.groups.names import group_id
from pubsub_udp.broker.session_topics import session_topic
from pubsub_udp.cluster.tree.group_homes import Rank, command_of, selection_of
from pubsub_udp.cluster.tree.local_delivery import BROKERS_TOPICS
from pubsub_udp.wire import control, envelope, peering
from pubsub_udp.wire.batch import UNKNOWN_COUNT, BatchHead, Contents, DeliveryOptions
from pubsub_udp.wire.group_calls import POLL, POLL_REPLY, Poll, PolledItem, PollReply, Presence
from pubsub_udp.wire.handshake import Capability
from tests.released.wire_samples import BATCH, ENVELOPED, GOLDEN, Format

TAG = Format(lambda value: control.PACKED_DELIVERY_TAG.pack(*value), control.PACKED_DELIVERY_TAG.unpack)
PLAIN_ENVELOPE = envelope.Envelope(1, 2, envelope.REPLAYED, -4, envelope.mark_brokers([81]))


def batch(**options):
    head = BatchHead(9, 5, 5, 3, "prøbe", DeliveryOptions(**options))
    return BATCH, (head, Contents([b"ab"], [], ()))


def enveloped(**changes):
    return ENVELOPED, (b"a batch", PLAIN_ENVELOPE._replace(**changes))


BODIES = {
    "spooled": (control.CREATION, control.Creation("tür", request=1, subscription=2, history=3, spooled=1)),
    "since": (control.SUBSCRIPTION, control.Subscribe(7, 2, ["a/+"], cursors=[], since_us=3)),
    "command_ttl": (control.COMMAND, control.Command(1, "echo", b"argument", ttl_us=2)),
    "call_ttl": (peering.CALL, peering.Call(1, "server", "caller", 2, "echo", b"argument", 3)),
    "dropped": batch(dropped=6, ttl_us=70, recipient="sink", qos=1),
    "dropped_unknown": batch(dropped=UNKNOWN_COUNT),
    "time_uncertain": batch(time_uncertain=True),
    "retained_copy": batch(retain=True, is_retained_copy=True, qos=0),
    "delivery_tag": (TAG, (1, 2)),
    "poll": (POLL, Poll(1, 2, [control.MessageRange(3, 4, 5, 1)], Presence.LOST, 6, "key", b"a join")),
    "poll_reply": (POLL_REPLY, PollReply(1, [PolledItem("tür", True, 2, b"a gap")])),
    "backlog": enveloped(stage=envelope.BACKLOG | envelope.RECENT),
    "unnoticed": enveloped(stage=envelope.UNNOTICED),
    "late": enveloped(lateness_us=5),
    "leaves_out": (ENVELOPED, (b"a batch", envelope.leaving_out(PLAIN_ENVELOPE, [82, 83]))),
}


def derived():
    """Two brokers work these names out apart, and a store keeps some of them."""
    session, subscribe = SimpleNamespace(name="sink", instance=12), control.Subscribe(7, 2, ["b/#", "a/+"])
    return {
        "session_topic": session_topic("fleet", "prøbe"),
        "group": group_id(session, control.Join(subscribe, "writers"), "c > 20"),
        "group_of_one": group_id(session, control.Join(subscribe), ""),
        "group_command": command_of("archive"),
        "group_selection": selection_of("archive", subscribe.patterns, "c > 20", "fleet"),
    }


def test_the_golden_values_are_still_what_is_sent():
    sent = {f"body.{name}": codec.encode(value) for name, (codec, value) in BODIES.items()}
    sent |= {f"name.{name}": text.encode() for name, text in derived().items()}
    lacking = [f"{name} {data.hex()}" for name, data in sent.items() if name not in GOLDEN]
    assert not lacking, "\n".join(["add the lines:", *lacking])
    assert sent == {name: GOLDEN[name] for name in sent}


@pytest.mark.parametrize("name", BODIES)
def test_a_golden_body_decodes(name):
    codec, value = BODIES[name]
    assert codec.decode(GOLDEN[f"body.{name}"]) == value


@pytest.mark.parametrize(
    ("numbered", "values"),
    [
        (Capability, {"GROUPS": 0x08, "SINCE": 0x10, "BACKLOGS": 0x20, "RETAINED": 0x40, "LEAN_LINKS": 0x80}),
        (control.GapReason, {"STORE_DAMAGED": 8, "SPOOL": 9}),
        (control.MessageState, {"TAKEN": 0, "ACKNOWLEDGED": 1, "REJECTED": 2}),
        (Presence, {"PRESENT": 0, "LEFT": 1, "LOST": 2}),
        (Rank, {"RESTORED": 0, "STORED": 1, "STORED_SUCCESSOR": 2, "IN_MEMORY": 3}),
    ],
)
def test_numbers_keep_their_meanings(numbered, values):
    assert {name: numbered[name] for name in values} == values


def test_reserved_names_keep_their_values():
    names = control.CANCEL, control.READ_SESSION, control.PEER_PREFIX, BROKERS_TOPICS
    assert names == ("$cancel", "$session", "$peer/", "$brokers")
