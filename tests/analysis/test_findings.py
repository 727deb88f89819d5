import pytest

from pubsub_udp.analysis import wording
from pubsub_udp.analysis.figures import worst_links
from pubsub_udp.analysis.output.findings import Level, findings_of
from tests.analysis.documents import at, crowd, document, file, interval, link, parts, percentiles, topic


def said(**sections):
    findings = findings_of(document(**sections))
    return "\n".join(" ".join([each.headline, *each.details, each.frames]) for each in findings)


def test_no_loss_is_claimed_only_for_datagrams_whose_fate_is_known():
    text = said(links=[link(undecided=10), link(3, lost=None)])
    assert "No loss shows on the 1 of 2 links that can be judged. 990 datagrams arrived" in text
    assert "Loss is unknown on 1 link" in text
    assert "Whether 10 datagrams" in text
    assert "No loss" not in said(links=[link(lost=None)])


@pytest.mark.parametrize(
    ("before", "after", "sentence"),
    [
        (50, 0, "All were lost before the capture point, on the way from 10.0.0.1."),
        (0, 50, "All were lost after the capture point, on the way to 10.0.0.2."),
        (20, 30, "20 were lost before the capture point, on the way from 10.0.0.1; 30 after"),
        (None, None, "All were lost on a side of the capture point that is unknown."),
    ],
)
def test_loss_is_placed_on_its_side_of_the_capture_point(before, after, sentence):
    assert sentence in said(links=[link(lost=50, lost_before=before, lost_after=after)])


@pytest.mark.parametrize(("longest", "verdict"), [(3, "could explain"), (9, "too long for independent")])
def test_a_burst_is_set_against_chance(longest, verdict):
    assert verdict in said(links=[link(lost=50, loss_bursts={"count": 2, "longest": longest})])


def test_an_outage_is_named_even_on_a_link_without_known_loss():
    outages = {"count": 1, "total_ms": 1500.0, "longest_ms": 1500.0, "longest_at_ns": at(3)}
    assert "outage of 1.50 s from 3.000 s (22:13:23.000 UTC)" in said(
        links=[link(lost=None, outages=outages)]
    )


def test_a_period_stands_out_only_if_the_loss_bunches_in_it():
    bunched = [interval(second, {5: 1, 40: 49, 41: 49, 90: 1}.get(second, 0)) for second in range(100)]
    text = said(links=[link(lost=100)], intervals=bunched)
    assert "Most of it (98.0%) fell between 40.000 s (22:14:00.000 UTC) and 42.000 s" in text
    assert "Most of it" not in said(links=[link(lost=100)], intervals=[interval(n, 1) for n in range(100)])


def test_a_host_stands_out_only_if_it_has_more_of_the_loss_than_of_the_traffic():
    lossy = [link(lost=30, dst=f"10.9.9.9:{port}") for port in range(4)]
    text = said(links=[*lossy, *map(link, range(2, 38))])
    assert "Links to or from 10.9.9.9 have 100% of the loss, and 10.0% of the traffic" in text
    assert text.count("Links to or from") == 1


def test_what_the_capture_missed_is_not_a_problem_of_the_network():
    findings = findings_of(document(links=[link(missed_by_capture=25)]))
    assert [finding.level for finding in findings] == [Level.FINE, Level.LIMIT]
    assert "missed 25 datagrams (2.50%)" in findings[1].headline


def test_example_frames_name_their_file_if_there_are_several():
    examples = [{"event": "lost_after", "file": "x/a.pcap", "frame": frame} for frame in (17, 40)]
    links = [link(lost=2, examples=examples)]
    assert "17, 40 (lost after capture)" in said(files=[file("x/a.pcap")], links=links)
    assert "17, 40 of a.pcap" in said(files=[file("x/a.pcap"), file("x/b.pcap")], links=links)
    assert "17, 40 of x/a.pcap" in said(files=[file("x/a.pcap"), file("y/a.pcap")], links=links)


def test_shares_of_latency_are_given_only_if_all_parts_are_known():
    whole = said(topics=[topic(latency_parts_ms=parts(network=2.5, broker=7.5))])
    assert "spent 7.50 ms waiting in the broker (75.0%) and 2.50 ms on the network (25.0%)" in whole
    partial = said(topics=[topic(latency_parts_ms=parts(network=2.5, broker=None))])
    assert (
        "spent 2.50 ms on the network. The capture cannot show the time spent waiting in the broker"
        in partial
    )


def test_a_slow_publisher_and_a_slow_interval_are_named():
    publishers = [
        topic(topic="stock", publisher=name, latency_ms=percentiles(10.0, p99))
        for name, p99 in [("near", 11.0), ("far", 300.0)]
    ]
    intervals = [interval(0), interval(1, p99=300.0), interval(2)]
    text = said(topics=[topic()], publishers=publishers, intervals=intervals)
    assert 'Messages from "far" were the slowest' in text
    assert "Latency peaked between 1.000 s" in text


def test_doubtful_deliveries_are_not_called_complete():
    assert "Every message" in said(topics=[topic()])
    assert "Every message" not in said(topics=[topic(undelivered=None)])
    assert '3 messages were not delivered, on topic "stock"' in said(topics=[topic(undelivered=3)])


def test_a_window_outside_the_capture_is_pointed_out():
    assert "ends before the time given with --since" in said(window={"since_ns": at(200)})


def test_a_capture_without_our_traffic_is_described():
    ports = [{"port": 53, "udp_datagrams": 8000}, {"port": 123, "udp_datagrams": 1000}]
    assert "9,000 UDP datagrams. Its busiest UDP ports are 53 and 123" in said(
        files=[file(busiest_ports=ports)]
    )


@pytest.mark.parametrize(
    ("offset", "words"), [(-50.0, "is 50.0 ms behind"), (1.0, "agree to within 6.00 ms")]
)
def test_a_clock_is_called_wrong_only_beyond_doubt(offset, words):
    assert words in said(clocks=[{"file": "b", "reference": "a", "offset_ms": offset, "uncertainty_ms": 5.0}])


def test_thousands_of_links_give_few_findings():
    assert len(findings_of(crowd())) < 12


def test_a_link_with_two_datagrams_does_not_outrank_real_loss():
    links = [link(2, 1, sent=2), link(3, 400), link(4, 1000, sent=10**7)]
    assert [each["lost"] for each in worst_links(document(links=links)["links"])] == [400, 1, 1000]


@pytest.mark.parametrize(
    ("part", "text"), [(0, "0%"), (1, "<0.01%"), (999_999, ">99.9%"), (10**6, "100%"), (None, "?")]
)
def test_a_share_never_rounds_some_to_none_or_most_to_all(part, text):
    assert wording.share(part, 10**6) == text
