import os

import pytest

from pubsub_udp.analysis.source import inspect_files
from tests.capture.building import pcap_bytes

ROTATED = ["run/x.pcap", "run/x.pcap1.gz", "run/x.pcap2", "run/x.pcap10"]
OTHERS = ["run/.hidden", "run/_SUCCESS", "run/y/a b#.pcap", "run/y/deep/c.pcap", "odd[1].pcap"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    for name in ROTATED + OTHERS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(pcap_bytes([]))
    monkeypatch.chdir(tmp_path)


def found(*paths):
    files = inspect_files(paths)
    assert [file.problem for file in files] == [None] * len(files)
    return [file.path for file in files]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("run", [*ROTATED, "run/y/a b#.pcap", "run/y/deep/c.pcap"]),
        ("run/x.pcap*", ROTATED),
        ("*/x.pcap?", ["run/x.pcap2"]),
        ("run/[yz]/d*", ["run/y/deep/c.pcap"]),
        ("**/*.pcap", ["odd[1].pcap", "run/x.pcap", "run/y/a b#.pcap", "run/y/deep/c.pcap"]),
        ("run/.h*", ["run/.hidden"]),
        ("odd[1].pcap", ["odd[1].pcap"]),
    ],
)
def test_folders_and_patterns_give_their_files_in_natural_order(path, expected):
    assert found(path) == expected


def test_a_url_may_be_a_folder_or_a_pattern(tmp_path):
    base = tmp_path.as_uri()
    assert found(f"{base}/run/y") == [f"{base}/run/y/a%20b%23.pcap", f"{base}/run/y/deep/c.pcap"]
    assert found(f"{base}/r*/x.pcap*") == [f"{base}/{name}" for name in ROTATED]


def test_a_file_counts_once_by_however_many_names_and_loops(tmp_path):
    os.symlink("..", "run/y/deep/up")
    os.symlink("run/y/deep/c.pcap", "latest")
    assert found("latest", tmp_path / "latest", "run/y", "run/y/**/c.pcap") == ["latest", "run/y/a b#.pcap"]


def test_what_leads_to_no_file_has_its_cause():
    os.mkdir("empty")
    os.mkfifo("pipe")
    files = inspect_files(["empty", "run/*.cap", "absent/*", "pipe", "", "gopher://user:secret@x/a"])
    assert [file.problem for file in files[:5]] == [
        "the folder holds no files",
        "no file matches",
        "no file matches",
        "not a regular file; save the capture to one first",
        "the path is empty",
    ]
    assert files[5].path == "gopher://user:***@x/a"
    assert "Unrecognized filesystem type" in files[5].problem
    assert "secret" not in files[5].problem
