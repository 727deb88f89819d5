"""JSON documents with chosen figures, for what would take a huge or a rare capture."""

from pubsub_udp.analysis.output.document import completed
from tests.capture.building import EPOCH_NS

HOSTILE_NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    r"$\frac{$ {{ 7*7 }}",
    "[bold red]x[/] :smile:",
    "温度/センサー",
]


def at(seconds):
    return EPOCH_NS + round(seconds * 1e9)


def percentiles(p50, p99=None):
    return {"p50": p50, "p90": p50, "p99": p99 or p50, "max": p99 or p50}


def parts(**means):
    means = {"publisher": 0.0, "network": 0.0, "retransmission": 0.0, "broker": 0.0} | means
    return {
        name: None if mean is None else {"mean": mean, **percentiles(mean)} for name, mean in means.items()
    }


def file(path="a.pcap", **figures):
    counts = {"frames": 9000, "udp_datagrams": 9000, "udp_payload_bytes": 900_000}
    return {"path": path, "format": "pcap", **counts, "first_ns": at(0), "last_ns": at(100)} | figures


def link(number=2, lost=0, **figures):
    return {
        "src": "10.0.0.1:50003",
        "dst": f"10.0.{number // 256}.{number % 256}:40000",
        "client": f"probe-{number}",
        "dialect": "windowed",
        "sent": 1000,
        "lost": lost,
        "lost_after": lost,
        **dict.fromkeys(["lost_before", "undecided", "missed_by_capture", "retransmitted"], 0),
        "rtt_ms": percentiles(10.0, 12.5),
    } | figures


def topic(name="stock", **figures):
    return {
        "name": name,
        "published": 900,
        "delivered": 900,
        "undelivered": 0,
        "latency_ms": percentiles(10.0),
        "latency_histogram": [{"from_ms": 10.0, "to_ms": 12.6, "count": 900}],
    } | figures


def interval(second, lost=0, p99=10.0):
    counts = {"sent": 100, "lost": lost, "retransmitted": lost, "delivered": 90}
    return {"start_ns": at(second), "end_ns": at(second + 1), **counts, "latency_ms": percentiles(10.0, p99)}


def document(**sections):
    return completed({"files": [file()], "window": {"interval_s": 1.0}} | sections)


def crowd(size=3000):
    return document(
        links=[link(number, lost=number % 400) for number in range(2, size + 2)],
        topics=[topic(f"t/{number}", latency_ms=percentiles(10.0, 10.0 + number)) for number in range(size)],
        intervals=[interval(second, lost=second % 7) for second in range(100)],
    )


def with_names(names):
    return document(
        files=[file(name, problem=f"not {name}") for name in names],
        links=[
            link(number, 5, client=name, examples=[{"event": "lost_after", "file": name, "frame": 7}])
            for number, name in enumerate(names, 2)
        ],
        topics=[topic(name, undelivered=1, latency_parts_ms=parts(network=10.0)) for name in names],
        publishers=[topic(topic=name, publisher=name) for name in names * 2],
        intervals=[interval(0, 5)],
    )
