import importlib.util
import json
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from pubsub_udp.analysis.java import require_java
from pubsub_udp.cli.analyze import analyze, require_analysis
from pubsub_udp.errors import CaptureError, InvalidArgument
from tests.analysis.scripted import Script, batch
from tests.analysis.without_spark import report_of
from tests.processes import SHORT_LIVED_JAVA


def test_help_has_an_example_and_loads_neither_spark_nor_numpy():
    code = (
        "import sys; from pubsub_udp.cli.analyze import analyze;"
        "analyze(['--help'], standalone_mode=False); print({'pyspark', 'numpy'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "pubsub-udp analyze run.pcap" in output
    assert output.endswith("set()\n")


@pytest.mark.slow
@pytest.mark.parametrize("with_spark", [True, False])
def test_it_prints_the_report_and_nothing_else_and_a_small_file_needs_no_java(tmp_path, with_spark):
    script = Script().shake_hands()
    script.client.record(1, 1, 0, batch(1, 5))
    path = script.write(tmp_path / "a.pcap")
    command = [
        sys.executable,
        "-m",
        "pubsub_udp",
        "analyze",
        path,
        "--json",
        *["--master=local[1]"] * with_spark,
    ]
    environment = os.environ | (SHORT_LIVED_JAVA if with_spark else {"JAVA_HOME": str(tmp_path)})
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if not line.startswith("progress: ")] == []
    assert json.loads(result.stdout) == report_of(path)
    assert [file.name for file in tmp_path.iterdir()] == ["a.pcap"]


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "pyspark" else object())
    with pytest.raises(CaptureError, match=r"needs pyspark: run `pip install 'pubsub-udp\[analysis\]'`"):
        require_analysis()


@pytest.mark.parametrize(
    ("version", "complaint"), [(None, "none was found"), ("1.8.0_392", "is Java 8"), ("11.0.2", "is Java 11")]
)
def test_without_java_17_it_says_what_to_install(tmp_path, monkeypatch, version, complaint):
    if version:
        (tmp_path / "java").write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2\n")
        (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    with pytest.raises(CaptureError, match=f"Java 17 or newer, and .*{complaint}: run `.* install "):
        require_java()


@pytest.mark.parametrize(
    ("spark", "java", "supported"),
    [
        ("4.0.1", "25.0.1", "17 and 21"),
        ("4.3.0", "27", "17, 21 and 25"),
        ("4.0.1", "21.0.4", None),
        ("4.2.0", "25.0.3", None),
        ("4.9.0", "29", None),
    ],
)
def test_a_java_that_is_too_new_for_the_installed_spark_is_named(
    tmp_path, monkeypatch, spark, java, supported
):
    (tmp_path / "java").write_text(f"#!/bin/sh\necho 'openjdk version \"{java}\"' >&2\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr("pyspark.__version__", spark)
    complaint = (
        f"is Java {java[:2]}, which is too new: Spark {spark[:3]} supports Java {supported}. .*JAVA_HOME"
    )
    with pytest.raises(CaptureError, match=complaint) if supported else nullcontext():
        require_java()


def test_a_wrong_java_home_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(CaptureError, match=r"JAVA_HOME is .* no bin/java"):
        require_java()


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["a", "--conf", "novalue"],
        ["a", "--port", "70000"],
        ["a", "--since", "soon"],
        ["a", "--since", "2m", "--until", "60"],
        ["a", "--interval", "0"],
        ["a", "--table", "messages"],
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    assert CliRunner().invoke(analyze, arguments).exit_code == 2


def test_if_no_file_can_be_read_it_fails_with_the_cause(tmp_path):
    error = CliRunner().invoke(analyze, [str(tmp_path / "absent.pcap")]).exception
    assert isinstance(error, CaptureError)
    assert str(error) == f"{tmp_path}/absent.pcap: no such file"


def test_a_bad_folder_is_refused_before_any_capture_is_opened(tmp_path):
    (tmp_path / "file").touch()
    error = CliRunner().invoke(analyze, ["absent.pcap", "--out", str(tmp_path / "file")]).exception
    assert isinstance(error, InvalidArgument)
    assert "it is not a folder" in str(error)


def test_a_failed_analysis_leaves_no_folder(tmp_path):
    result = CliRunner().invoke(analyze, [str(tmp_path / "absent.pcap"), "--out", str(tmp_path / "a/b")])
    assert isinstance(result.exception, CaptureError)
    assert list(tmp_path.iterdir()) == []
