"""Real nodes rotate their captures, and the analysis reads the folder as one capture."""

import signal

import pytest

from tests.analysis.without_spark import COUNTS, figures, packets_of, report_of
from tests.processes import free_address, wait_for

FILE_HEADER = 24
LINES = b"".join(b"%0500d\n" % number for number in range(300))


def counts(report):
    return [figures(topic, *COUNTS) for topic in report["topics"]]


def link_counts(report):
    names = ("sent", "bytes", "lost", "missed_by_capture", "retransmitted", "duplicated", "reordered")
    return {(link["src"], link["dst"]): figures(link, *names) for link in report["links"]}


def test_each_nodes_folder_gives_the_counts_of_a_single_file(cli, tmp_path):
    def rotating(name):
        (tmp_path / name).mkdir()
        return "--pcap", tmp_path / name / "run.pcap", "--pcap-size=20k", "--pcap-seconds=0.2"

    broker = cli.broker(*rotating("broker"))
    relay = cli.relay(broker.address, *rotating("relay"))
    sub = cli.sub("t", "-C300", *rotating("sub"))
    assert cli.run("pub", "t", "-l", "--pcap", tmp_path / "pub.pcap", input=LINES).returncode == 0
    assert (sub.wait(), sub.output) == (0, LINES)
    assert [node.signal(signal.SIGTERM).wait() for node in (relay, broker)] == [0, 0]

    for name in ("broker", "relay", "sub"):
        files = sorted((tmp_path / name).iterdir())
        assert len(files) > 5 and max(path.stat().st_size for path in files) <= 20_000
        joined = tmp_path / f"{name}.pcap"
        records = b"".join(path.read_bytes()[FILE_HEADER:] for path in files)
        joined.write_bytes(files[0].read_bytes()[:FILE_HEADER] + records)
        report, single = report_of(tmp_path / name), report_of(joined)
        assert [file["problem"] for file in report["files"]] == [None] * len(files)
        assert counts(report) == counts(single)
        assert link_counts(report) == link_counts(single)
    report = report_of(tmp_path / "broker")
    assert counts(report) == [(300, 300, 0)]
    assert report["topics"][0]["published"] == report_of(tmp_path / "pub.pcap")["topics"][0]["published"]


@pytest.mark.parametrize("verb", ["broker", "relay"])
def test_a_node_without_traffic_rotates_and_keeps_the_newest_files(cli, tmp_path, verb):
    (folder := tmp_path / "run").mkdir()
    (config := folder.with_suffix(".toml")).write_text(
        'pcap = "run/run.pcap"\npcap-seconds = 0.02\npcap-size = "1M"\npcap-files = 3'
    )
    flags = "--pcap", folder / "run.pcap", "--pcap-seconds=0.02", "--pcap-files=3"
    node = cli.broker("--config", config) if verb == "broker" else cli.relay(free_address(), *flags)
    seen = set()
    wait_for(lambda: seen.update(folder.iterdir()) or len(seen) > 6, "more files than are kept")
    assert node.signal(signal.SIGTERM).wait() == 0
    kept = sorted(folder.iterdir())
    assert kept == sorted(seen | set(kept))[-3:]
    assert [path.stat().st_size for path in kept] == [FILE_HEADER] * 3


def test_a_running_node_has_written_what_it_recorded_without_rotation_too(cli, tmp_path):
    cli.broker("--pcap", tmp_path / "run.pcap")
    assert cli.run("pub", "t", "x").returncode == 0
    wait_for(lambda: "CLOSE" in [each["kind_name"] for each in packets_of(tmp_path / "run.pcap")])
    assert report_of(tmp_path / "run.pcap")["topics"][0]["published"] == 1


@pytest.mark.parametrize("verb", ["broker --listen 127.0.0.1:0", "relay 127.0.0.1:0 127.0.0.1:9", "sub t"])
def test_rotation_without_a_capture_is_wrong_usage(cli, verb):
    result = cli.run(*verb.split(), "--pcap-size", "1M")
    assert result.returncode == 2
    assert b"--pcap-size (pcap_size=) needs a capture to rotate" in result.stderr
