import pytest

from tests.capture.building import EPOCH_NS, ETHERNET, RAW, pcap_bytes, udp
from tests.capture.reading import WHOLE, datagrams_of, entry_of, payloads_of, skipped_of
from tests.capture.wrapping import PPP, ethernet, ppp


def part(numbers, link_type=RAW, **options):
    wrap = {ETHERNET: ethernet, PPP: ppp}.get(link_type, bytes)
    return pcap_bytes([(EPOCH_NS + n * 1000, wrap(udp(b"%d" % n))) for n in numbers], link_type, **options)


@pytest.mark.parametrize("split_size", [7, 24, 61, 200, WHOLE])
def test_joined_files_are_read_whole_each_by_its_own_header(tmp_path, split_size):
    parts = [
        part([]),
        part([1, 2]),
        part([3, 4], ETHERNET, byte_order=">"),
        part([], PPP),
        part([5, 6], nanoseconds=False),
        part([7, 8], PPP, byte_order=">", nanoseconds=False),
        part([]),
    ]
    (tmp_path / "a").write_bytes(b"".join(parts))
    found = [(seen.frame, seen.time_ns, seen.payload) for seen in datagrams_of(tmp_path / "a", split_size)]
    assert found == [(n, EPOCH_NS + n * 1000, b"%d" % n) for n in range(1, 9)]
    assert entry_of(tmp_path / "a", split_size)["problem"] is None


def test_a_long_file_of_another_format_takes_few_rounds_of_surveys(tmp_path):
    (tmp_path / "a").write_bytes(part(range(50), nanoseconds=False) + part(range(400), PPP, byte_order=">"))
    rounds = []
    assert len(datagrams_of(tmp_path / "a", 1000, rounds)) == len(datagrams_of(tmp_path / "a")) == 450
    assert len(rounds) <= 3


def test_an_appended_file_of_an_unsupported_link_type_is_counted(tmp_path):
    (tmp_path / "a").write_bytes(part([1]) + part([2, 3], 239) + part([4]))
    assert payloads_of(tmp_path / "a") == [b"1", b"4"]
    assert skipped_of(tmp_path / "a") == {"link type 239 (NFLOG)": 2}


@pytest.mark.parametrize(
    ("rest", "problem"), [(part([])[:20], "is cut off"), (part([2], 0x1_0001), "starts another file, but ")]
)
def test_a_faulty_later_header_is_named(tmp_path, rest, problem):
    (tmp_path / "a").write_bytes(part([1]) + rest)
    assert payloads_of(tmp_path / "a") == [b"1"]
    assert problem in entry_of(tmp_path / "a")["problem"]


def test_a_time_that_equals_the_magic_number_is_no_header(tmp_path):
    (tmp_path / "a").write_bytes(pcap_bytes([(0xA1B2C3D4 * 10**9, udp(b"x"))] * 2))
    assert payloads_of(tmp_path / "a") == [b"x"] * 2


@pytest.mark.parametrize("split_size", [60, WHOLE])
def test_files_joined_out_of_order_have_their_least_and_greatest_time(tmp_path, split_size):
    (tmp_path / "a").write_bytes(part([5, 6]) + part([1, 2]) + part([3, 4]))
    entry = entry_of(tmp_path / "a", split_size)
    assert (entry["earliest_ns"], entry["latest_ns"]) == (EPOCH_NS + 1000, EPOCH_NS + 6000)
