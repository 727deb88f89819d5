import os

from pubsub_udp.analysis.class_archive import archive_option


def test_a_draft_is_used_only_once_java_has_finished_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    option, _, draft = archive_option().strip('"').partition("=")
    assert option == "-XX:ArchiveClassesAtExit"
    with open(draft, "wb"):
        os.utime(draft, (1 << 32, 1 << 32))
        assert "ArchiveClassesAtExit" in archive_option()
    os.utime(draft, (0, 0))
    assert "SharedArchiveFile" in archive_option()
    assert [path.suffix for path in (tmp_path / "pubsub-udp").iterdir()] == [".jsa"]


def test_spark_starts_without_a_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert archive_option() == ""
