"""What the datagrams of wire_v1.txt mean. Within a body no two fields are alike, so a swap shows."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pubsub_udp.wire import control, copies, peering, repair, ring
from pubsub_udp.wire.ack import Ack, decode_ack, encode_ack
from pubsub_udp.wire.batch import BatchHead, Contents, DeliveryOptions, Handling, decode_batch, encode_batch
from pubsub_udp.wire.envelope import Envelope, unwrap, wrap
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts

_LINES = Path(__file__).with_name("wire_v1.txt").read_text().splitlines()
GOLDEN = {name: bytes.fromhex(data) for name, data in (line.split() for line in _LINES if line[0] != "#")}

CONNECTION = 0x0102030405060708
NUMBER = 0x1112131415161718
CHANNEL = 0x21222324
SEQUENCE = 0x3132333435
AGE_US = 0x4142434445464748


class Format(NamedTuple):
    encode: Callable
    decode: Callable


def _encode_batch(value):
    head, contents = value
    return encode_batch(
        head.stream, head.first, head.previous, head.publisher.encode(), contents, head.handling
    )


EMPTY = Format(bytes, bytes)
ACK = Format(encode_ack, decode_ack)
BATCH = Format(_encode_batch, decode_batch)
OUTCOME = Format(control.encode_outcome, control.decode_outcome)
ENVELOPED = Format(lambda value: wrap(*value), unwrap)
PROBE = Format(lambda value: copies.encode_probe(*value), copies.decode_probe)
REPAIR = Format(repair.REPAIR.build, repair.REPAIR.parse)

CURSORS = [control.Cursor(stream=91, reached=92), control.Cursor(stream=93, reached=94)]
MEMBER = ring.RingMember(name="b1", broker=81, host="192.0.2.1", port=50003, has_store=True)
OTHER_MEMBER = ring.RingMember(name="b2", broker=82, host="2001:db8::2", port=50004, has_store=False)
HOLDING = copies.Holding(topic="tür", epoch=71, version=72, log=73, start=74, end=75)
HEAD = copies.LogHead(log=61, exists=True, history=62, start=63, history_start=64)
PLACES = [copies.Place(key=51, offset=52)]
COOKIE = bytes(range(100, 124))


def _standing(true_flag):
    flags = {flag: flag == true_flag for flag in ("leaving", "wants_view", "restored", "knows_subscriptions")}
    founder = ring.Founder(rank=2, name="b0", hops=7)
    value = ring.Standing(
        member=MEMBER, ring=3, epoch=4, complete=5, unlinked=[8, 9], founder=founder, seen_as="::1", **flags
    )
    return ring.STANDING, value


# A name is the packet's type, and after a dot the variant.
PLAIN = {
    "ACK": (ACK, Ack(received=20, duplicated=3, held_us=400, floor=1, ranges=[(1, 21)])),
    "NAK": (ACK, Ack(received=20, duplicated=3, held_us=400, floor=2, ranges=[(5, 12), (14, 27)])),
    "RTS": (
        RTS,
        Rts(
            name="prøbe",
            instance=2,
            keepalive_ms=3,
            credit=4,
            window=5,
            datagram_limit=1300,
            returning=False,
            rtt_us=6,
            key_id=7,
            cookie=COOKIE,
            nice=-8,
            routing=4,
            noise=b"first",
            version=1,
        ),
    ),
    "CTS": (
        CTS,
        Cts(
            verdict=2,
            code=14,
            incarnation=3,
            session=4,
            keepalive_ms=5,
            credit=6,
            window=7,
            cookie=COOKIE,
            name="b1",
            routing=3,
            tells_gaps=True,
            noise=b"second",
            version=1,
        ),
    ),
    "MESSAGE.confirmation": (OUTCOME, control.Outcome(request=7, code=0, body=b"")),
    "HEARTBEAT": (EMPTY, b""),
    "CLOSE": (control.CLOSE, control.Close(code=8, text="going away")),
    "CREDIT": (Format(control.encode_credit, control.decode_credit), 1 << 33),
    "RESET": (EMPTY, b""),
    "CHALLENGE": (EMPTY, b""),
    "RESPONSE": (EMPTY, b""),
    "REPAIR": (REPAIR, {"covered": 0x4182, "symbol": b"\0\3sum"}),
    "IDLE_PROBE": (Format(control.encode_idle_probe, control.decode_idle_probe), 25.5),
}
PLAIN["RTS.capabilities"] = RTS, PLAIN["RTS"][1]._replace(capabilities=0x0A0B0C0D, repair=3, metered=True)
PLAIN["CTS.capabilities"] = (
    CTS,
    PLAIN["CTS"][1]._replace(capabilities=0x0A0B0C0D, repair=2, metered=True, datagram_limit=900, grace_s=30),
)
SEQUENCED = {
    "CREATION": (control.CREATION, control.Creation(name="tür", request=1, subscription=2, history=3)),
    "PUBLICATION": (
        BATCH,
        (BatchHead(stream=9, first=5, last=6, previous=3, publisher="prøbe"), Contents([b"ab", b""], [], ())),
    ),
    "PUBLICATION.options": (
        BATCH,
        (
            BatchHead(
                stream=9,
                first=5,
                last=6,
                previous=3,
                publisher="prøbe",
                handling=Handling(ttl_us=70, recipient="sink"),
                last_delay_us=1500,
            ),
            Contents([b"ab", b"\0\xff\n"], [b'{"c":21.5}', b""], (0, 1500)),
        ),
    ),
    "PUBLICATION.enveloped": (
        ENVELOPED,
        (b"a batch", Envelope(epoch=1, origin=2, stage=3, nice=-4, marks=b"bloom")),
    ),
    "SUBSCRIPTION": (
        control.SUBSCRIPTION,
        control.Subscribe(
            request=7,
            subscription=2,
            patterns=["a/+", "b/#"],
            overflow=1,
            standing_us=3,
            cursors=CURSORS,
            history=4,
            where="c > 20",
            durable="archive",
            expiry_s=5,
            epoch=6,
        ),
    ),
    "UNSUBSCRIPTION": (control.UNSUBSCRIPTION, control.Unsubscribe(request=1, subscription=2)),
    "MESSAGE": (OUTCOME, control.Outcome(request=7, code=20, body=b"not yours")),
    "GAP": (
        control.GAP,
        control.GapNotice(
            reason=5, stream=9, first=11, last=20, missed=4, publisher="prøbe", previous=8, log=6, offset=7
        ),
    ),
    "COMMAND": (control.COMMAND, control.Command(request=1, name="$drop", argument=b"topic")),
    "END": (EMPTY, b""),
    "ADVERTISEMENT": (
        control.ADVERTISEMENT,
        control.Advertise(request=2, topic="tür", filters=["", "c = *"], has_strength=True, strength=-3),
    ),
    "SERVICE": (control.SERVICE, control.Service(request=2, name="echo", offered=True)),
    "WILL": (control.WILL, control.Will(request=1, topic="tür", payload=b"gone")),
    "CONSUMED": (
        control.CONSUMED,
        control.Consumed(
            request=1, epoch=2, durable="archive", marks=[control.Mark(topic="tür", log=3, offset=4)]
        ),
    ),
    "JOIN": (
        control.JOIN,
        control.Join(
            subscribe=control.Subscribe(request=1, subscription=2, patterns=["tür"], cursors=[], since_us=3),
            group="writers",
            is_ordered=True,
            max_unacked=4,
            ack_timeout_ms=5,
            max_deliveries=6,
            dead_letter="failed",
            request=1,
        ),
    ),
    "SETTLEMENT": (
        control.SETTLEMENT,
        control.Settlement(
            request=1,
            subscription=2,
            prefetch=3,
            ranges=[control.MessageRange(batch=4, first=5, messages=6, state=2)],
        ),
    ),
    "IDENTITY": (
        peering.IDENTITY,
        peering.Identity(
            broker=2, version=3, number=4, has_store=True, has_older_subscriptions=False, patterns=["tür/#"]
        ),
    ),
    "BACKLOG_QUERY": (peering.BACKLOG_QUERY, peering.BacklogQuery(epoch=2, origin=3, peer=4)),
    "BACKLOG_INTEREST": (
        peering.BACKLOG_INTEREST,
        peering.BacklogInterest(epoch=2, origin=3, peer=4, pattern="tür/#", where="p > 1"),
    ),
    "GIVE_UP": (peering.GIVE_UP, peering.GiveUp(name="b1")),
    "LINKS": (
        peering.LINKS,
        peering.Links(broker=2, version=3, name="b1", rendezvous="b0", leaving=True, links=[4, 5], dead=[6]),
    ),
    "INCARNATION": (
        peering.INCARNATION,
        peering.Incarnation(
            broker=2,
            version=3,
            name="b1",
            knows_last_publisher=True,
            last_publisher=4,
            never_published=True,
            is_replaying=False,
            has_ended=True,
            started_us=6,
            left_us=5,
            has_returners=True,
            keepalive_ms=7,
        ),
    ),
    "PHASE": (peering.PHASE, peering.Phase(epoch=1, phase=2)),
    "SETTLED": (peering.SETTLED, peering.Settled(updates=3)),
    "LINE": (peering.LINE, peering.Line(pattern="a/+", where="c > 20", client="sink", present=True)),
    "REGISTRATION": (
        peering.REGISTRATION,
        peering.Registration(pattern="a/+", where="c > 20", client="sink", broker=2, epoch=3, present=False),
    ),
    "SUPPLY": (peering.SUPPLY, peering.Supply(topic="tür", where="c = *", present=True)),
    "CLAIM": (peering.CLAIM, peering.Claim(topic="tür", client="prøbe", strength=-3, present=True)),
    "ROUTE": (
        peering.ROUTE,
        peering.Route(
            client="sink", broker=2, instance=3, serial=4, nice=-5, away=False, key="fleet", present=True
        ),
    ),
    "OFFER": (peering.OFFER, peering.Offer(command="echo", client="sink", present=True)),
    "TOPIC": (peering.TOPIC, peering.TopicNews(name="tür", version=2, history=3, present=True)),
    "RECEIPT": (
        Format(peering.encode_receipt, peering.decode_receipt),
        [peering.Taken(channel=4, records=6, code=10), peering.Taken(channel=5, records=1, code=0)],
    ),
    "CALL": (
        peering.CALL,
        peering.Call(request=1, client="sink", caller="prøbe", hops_left=9, name="echo", argument=b"x"),
    ),
    "QUERY": (
        peering.QUERY,
        peering.Query(
            query=1,
            epoch=2,
            client="sink",
            patterns=["a/+"],
            where="c > 20",
            history=3,
            standing_us=4,
            cursors=CURSORS,
        ),
    ),
    "ANSWER": (peering.ANSWER, peering.Answer(query=2, complete=True, topic="tür", batch=b"a batch")),
    "REDIRECT": (
        ring.REDIRECT,
        ring.View(
            ring=7,
            epoch=6,
            copies=3,
            members=[MEMBER, OTHER_MEMBER],
            floor=4,
            past=[ring.PastView(epoch=5, members=[MEMBER])],
        ),
    ),
    "STANDING": _standing("leaving"),
    "STANDING.wants_view": _standing("wants_view"),
    "STANDING.restored": _standing("restored"),
    "BALLOT": (
        ring.BALLOT,
        ring.Ballot(epoch=1, step=2, round=3, proposer=4, accepted_round=5, accepted_from=6, view=b"a view"),
    ),
    "HOLDINGS": (
        copies.HOLDINGS,
        copies.Holdings(
            epoch=2,
            is_last=True,
            complete=3,
            knows_subscriptions=False,
            holdings=[HOLDING],
            enrolments=[
                copies.Enrolment(
                    key=4,
                    durable="archive",
                    client="sink",
                    patterns=["a/+"],
                    where="c > 20",
                    expiry_s=5,
                    idle_s=6,
                    gap=7,
                    owner="fleet",
                )
            ],
        ),
    ),
    "FETCH": (copies.FETCH, copies.Fetch(epoch=1, holding=HOLDING)),
    "COPY": (
        Format(copies.encode_copy, copies.decode_copy),
        copies.Copy(epoch=1, version=2, start=3, nice=-4, topic="tür", batch=b"a batch"),
    ),
    "AMENDMENT": (
        copies.AMENDMENT,
        copies.Amendment(
            epoch=2, version=3, topic="tür", head=HEAD, places=PLACES, departed=[4], ended=[5, 6]
        ),
    ),
    "STATE": (
        copies.STATE,
        copies.State(
            epoch=2,
            topic="tür",
            head=HEAD,
            version=3,
            end=4,
            addressed_end=5,
            eras=[copies.Era(epoch=6, start=7)],
            places=PLACES,
            cursors=CURSORS,
            common=8,
        ),
    ),
    "PROBE": (PROBE, (1, 2)),
    "HELD": (PROBE, (3, 4)),
    "CAPACITY": (ring.CAPACITY, ring.Capacity(room=-2, reserve=3, used=4, demand=5)),
}
SEQUENCED["PUBLICATION.retained"] = (
    BATCH,
    (
        BatchHead(9, 5, 5, 0, "prøbe", DeliveryOptions(7, qos=1, retain=True, is_retained_copy=True)),
        Contents([b"ab"], [], ()),
    ),
)
SEQUENCED["SUBSCRIPTION.retained"] = (
    control.SUBSCRIPTION,
    control.Subscribe(request=1, subscription=2, patterns=["tür"], cursors=[], retained=2),
)
SEQUENCED["QUERY.retained"] = peering.QUERY, SEQUENCED["QUERY"][1]._replace(retained=1)
