import pytest

import pubsub_udp
from pubsub_udp.runtime.config import read_config

TEXT = 'name = "ü"\nstrict-topics = true\nhistory = 5\ngrace = 30\npcap = "b.pcap"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_editors_save_it_reads_the_same(tmp_path, encoding, newline):
    (tmp_path / "c").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    expected = {"name": "ü", "strict_topics": True, "history": 5, "grace": 30, "pcap": tmp_path / "b.pcap"}
    assert read_config(tmp_path / "c") == expected


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"histroy = 5", "key 'histroy': no such key; did you mean 'history'"),
        (b'history = "5"', "key 'history': Expected `int`, got `str`"),
        (b"history = -1", "key 'history': .*at least 0"),
        (b'overflow = "never"', "key 'overflow': .*'wait' or 'drop'"),
        (b"receive_buffer = 99999999999999", "key 'receive_buffer': .*1 GiB"),
        (b'listen = "a:b"', "key 'listen': bad address"),
        (b"max-topics = 1\nmax_topics = 2", "key 'max_topics': it is given twice"),
        (b"[broker]\nhistory = 1", "key 'broker': keys go at the top"),
        (b"history = 1\nname = b1\n", "line 2.*: name = b1"),
        (b'\nname = "\xfc"', "line 2 is not UTF-8"),
        (b"\ngrace = " + b"9" * 5000, "the number in line 2 has too many digits"),
        (b"max_topics = 0x" + b"f" * 5000, "key 'max_topics': .*64 bits"),
        (b"history = " + b"9" * 30, "key 'history': .*64 bits"),
        (b"grace = " + b"9" * 400, "key 'grace'"),
        (b"grace = nan", "key 'grace': .*a number, not nan"),
        (b"grace = -inf", "key 'grace': .*at least 0"),
        (b"grace = 1979-05-27", "key 'grace': Expected `float`"),
        (b'store = "a\\u0000b"', "key 'store': .*must be a path"),
        (b"peers = " + b"[" * 5000, "not valid TOML"),
        (bytes(2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_key(tmp_path, content, complaint):
    (tmp_path / "c").write_bytes(content)
    with pytest.raises(pubsub_udp.ConfigError, match=complaint):
        read_config(tmp_path / "c")


async def test_keywords_overrule_the_file(tmp_path):
    (tmp_path / "c").write_text('listen = "127.0.0.1:0"\nname = "file"\nhistory = 5')
    async with (
        pubsub_udp.Broker(config=tmp_path / "c", name="given") as broker,
        pubsub_udp.connect(broker) as client,
    ):
        await client.create_topic("t")
        assert (broker.status()["name"], broker.status()["topics"][0]["history"]) == ("given", 5)
