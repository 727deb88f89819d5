"""Makes real traffic with every kind of packet that only the compact form has."""

from functools import cache

from pubsub_udp.sim.faults import Faults
from tests.transport.long_links import LongLink

TOPIC = "sensors/7/temp"


@cache
def long_link_traffic(sealed=False):
    """Return the datagrams to and from a metered client with repair, across a lossy link.

    They leave room for a tag, or for the long form's heads.
    """
    link = LongLink(Faults(delay=0.05, loss=0.1), sealed=sealed, link="metered", repair="max", mtu=1300)
    far, near = link.far, link.near
    readers = [near.subscribe("#"), far.subscribe("news")]
    sends = [
        lambda: far.publish(TOPIC, [b"21.5"]),
        lambda: [far.publish(topic, [b"x"], attributes={"c": 21}, ttl=60) for topic in (TOPIC, "other")],
        lambda: far.publish(TOPIC, [bytes(300)], to="near"),
        lambda: far.publish(TOPIC, [b""]),
        lambda: far.publish(TOPIC, [b"one", b"two"]),
        lambda: near.publish("news", [b"rain"]),
    ]
    for place, send in enumerate(sends * 5):
        link.at(link.now + 0.1 * place, send)
    link.run_for(5)
    for size in (2000, 40_000):
        far.publish(TOPIC, [bytes(size)])
        link.run_for(10)
    assert [len(reader.messages) for reader in readers] == [42, 5]
    far.close()
    return tuple(bytes(sent.data) for sent in link.sent)
