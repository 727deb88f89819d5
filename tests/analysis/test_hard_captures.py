"""Captures in which a simple reading would be wrong: stalls, restarts, rotation and snap lengths."""

from functools import cache

from pubsub_udp.analysis.output.findings import findings_of
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from tests.analysis.without_spark import COUNTS, figures, link_from, report_of
from tests.capture.building import ip_packet, write_pcap
from tests.capture.taps import tap
from tests.traffic import numbered, publish_steadily

LINK = Faults(delay=0.01)


class Scene:
    def __init__(self, faults=LINK, size=64):
        self.world = world = World(1, faults)
        self.publisher, self.subscriber = world.client("pub"), world.client("sub")
        self.at_broker, self.at_subscriber = tap(world, world.broker_host), tap(world, self.subscriber.host)
        self.reader = self.subscriber.subscribe("stock")
        publish_steadily(world, self.publisher, "stock", numbered(400, size), 0.01)

    def finish(self):
        self.world.run_for(15)
        self.publisher.close()
        self.subscriber.close()
        return self


@cache
def plain():
    return Scene().finish()


def said(report):
    return " ".join(" ".join([finding.headline, *finding.details]) for finding in findings_of(report))


def test_a_stall_on_the_path_is_named_and_counts_in_the_latency(tmp_path):
    scene = Scene()
    scene.world.run_for(1)
    scene.world.link("broker", "sub").faults = Faults(delay=0.8)
    scene.world.run_for(0.02)
    scene.world.link("broker", "sub").faults = LINK
    text = said(report_of(write_pcap(tmp_path / "a", scene.finish().at_broker)))
    assert "A queue or a stall held datagrams up" in text and '"sub"' in text.partition("A queue")[2][:120]
    assert "The latencies include what messages waited there" in text and "the slowest in 810 ms" in text
    assert "stall" not in said(report_of(write_pcap(tmp_path / "b", plain().at_broker)))


def test_messages_that_died_with_a_broker_are_undelivered(tmp_path):
    scene = Scene()
    scene.world.run_for(1)
    scene.world.partition("sub", "broker")
    scene.world.run_for(0.5)
    scene.world.start_broker()
    scene.world.partition("sub", "broker", cut=False)
    (topic,) = report_of(write_pcap(tmp_path / "a", scene.finish().at_subscriber))["topics"]
    assert scene.reader.missed > 40
    assert figures(topic, *COUNTS) == (400, len(scene.reader.messages), scene.reader.missed)


def test_rotated_files_that_see_both_sides_of_a_relay_have_one_clock(tmp_path):
    def relayed(time_ns, packet):
        hosts = ".".join(map(str, packet[12:16])), ".".join(map(str, packet[16:20]))
        ports = int.from_bytes(packet[20:22]), int.from_bytes(packet[22:24])
        ends = [(host, port if port == 50003 else port + 1) for host, port in zip(hosts, ports, strict=True)]
        return time_ns + (10_000_000 if ports[0] == 50003 else -10_000_000), ip_packet(*ends, packet[28:])

    frames = sorted([*plain().at_broker, *(relayed(*frame) for frame in plain().at_broker)])
    paths = [write_pcap(tmp_path / f"x{at:05}", frames[at : at + 300]) for at in range(0, len(frames), 300)]
    report = report_of(*paths)
    assert report["clocks"] == []
    assert figures(report["topics"][0], *COUNTS) == (400, 400, 0)


def test_what_a_snap_length_hides_is_not_shown_as_certain(tmp_path):
    frames = Scene(Faults(delay=0.01, loss=0.1), size=5000).finish().at_broker
    whole = report_of(write_pcap(tmp_path / "a", frames))
    cut = report_of(write_pcap(tmp_path / "b", frames, snap_length=128))
    assert (whole["files"][0]["cut_datagrams"], whole["topics"][0]["undelivered"]) == (0, 0)
    assert cut["files"][0]["cut_datagrams"] == sum(len(frame) > 128 for _, frame in frames)
    assert cut["topics"][0]["undelivered"] is None
    down, true_down = (link_from(report, "10.0.0.1", "10.0.0.3") for report in (cut, whole))
    assert figures(down, "lost", "lost_before") == (true_down["lost"], None)
    assert "snap length cut" in said(cut) and "Every message" not in said(cut)
