import pyarrow as pa
import pytest

from tests.capture.reading import entry_of, payloads_of
from tests.capture.test_gzip import FORMATS, PAYLOADS

SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\4\0\0\0size"

pytestmark = pytest.mark.parametrize("codec", ["zstd", "lz4"])


def packed(content, codec):
    return pa.compress(content, codec, asbytes=True)


@pytest.mark.parametrize("name", FORMATS)
def test_several_frames_are_read_as_one(tmp_path, codec, name):
    content, path = FORMATS[name], tmp_path / "a"
    frames = [packed(piece, codec) for piece in (content[:10], b"", content[10:])]
    path.write_bytes(SKIPPABLE_FRAME * (codec == "zstd") + SKIPPABLE_FRAME.join(frames))
    assert payloads_of(path, split_size=100) == PAYLOADS
    assert (entry_of(path)["format"], entry_of(path)["problem"]) == (name, None)


def test_all_before_a_cut_is_read(tmp_path, codec):
    (tmp_path / "a").write_bytes(packed(FORMATS["pcap"], codec) + packed(FORMATS["pcap"], codec)[:9])
    assert payloads_of(tmp_path / "a") == PAYLOADS
    assert entry_of(tmp_path / "a")["problem"] == f"the {codec} stream is cut off"


def test_all_before_damage_is_read(tmp_path, codec):
    (tmp_path / "a").write_bytes(packed(FORMATS["pcap"], codec) + b"?" * 30)
    entry = entry_of(tmp_path / "a")
    assert entry["frames"] == len(PAYLOADS)
    assert entry["problem"].startswith(f"the {codec} stream is damaged (")


def test_a_file_that_is_cut_before_any_content_has_its_cause(tmp_path, codec):
    (tmp_path / "a").write_bytes(packed(FORMATS["pcap"], codec)[:5])
    assert entry_of(tmp_path / "a")["problem"] == f"the {codec} stream is cut off"
