import errno
from html.parser import HTMLParser
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pubsub_udp.analysis.output.folder import reserved_folder, write_folder
from pubsub_udp.analysis.results import SCHEMAS
from pubsub_udp.errors import CaptureError, InvalidArgument
from tests.analysis.documents import HOSTILE_NAMES, crowd, document, file, link, with_names

pytestmark = pytest.mark.filterwarnings("error")  # matplotlib only warns of missing glyphs and empty plots


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("report", [document(files=[]), document(links=[link(lost=None, rtt_ms=None)])])
def test_empty_and_unknown_columns_keep_their_types(tmp_path, report):
    write_folder(report, tmp_path)
    for name, schema in SCHEMAS.items():
        table = pq.read_table(tmp_path / f"{name}.parquet")
        assert table.schema == schema
        assert table.to_pylist() == report[name]


def test_names_stay_text_and_the_page_needs_no_other_file(tmp_path):
    page = Page(write_folder(with_names(HOSTILE_NAMES), tmp_path))
    assert all(name in page.text for name in HOSTILE_NAMES)
    assert not {"script", "link", "iframe", "a"} & set(page.tags)
    assert "onerror" not in dict(page.attributes)
    sources = [value for name, value in page.attributes if name in ("src", "href")]
    assert len(sources) == 3 + len(HOSTILE_NAMES)
    assert all(source.startswith("data:image/svg+xml;base64,") for source in sources)


def test_invisible_characters_and_file_names_that_are_not_utf8_are_spelled_out(tmp_path):
    page = Page(write_folder(document(files=[file("a\udcff\u202e.pcap")]), tmp_path))
    assert r"a\udcff\u202e.pcap" in page.text
    assert pq.read_table(tmp_path / "files.parquet")["path"].to_pylist() == ["a\\udcff\u202e.pcap"]


def test_the_page_shows_the_worst_of_many_links_and_the_table_holds_all(tmp_path):
    page = Page(write_folder(crowd(), tmp_path))
    assert "the worst 25 of 3,000 links" in page.text
    assert page.tags.count("tr") < 150
    assert pq.read_table(tmp_path / "links.parquet").num_rows == 3000


def test_a_full_disk_leaves_the_earlier_results_whole(tmp_path, monkeypatch):
    write_folder(document(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write_bytes = Path.write_bytes

    def fail_on_the_page(path, data):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_page)
    with pytest.raises(CaptureError, match="No space left"):
        write_folder(document(links=[link()]), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["", "s3://bucket/out", "file", "file/below", "taken", "new/" + "x" * 300])
def test_a_folder_that_cannot_take_the_results_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("taken/links.parquet").mkdir(parents=True)
    with pytest.raises(InvalidArgument, match="cannot write"), reserved_folder(name):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "taken"]


@pytest.mark.parametrize("name", ["", "s3://bucket/out"])
def test_a_caller_in_python_is_refused_a_url_too(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgument, match="give a local folder"):
        write_folder(document(), name)
    assert list(tmp_path.iterdir()) == []
