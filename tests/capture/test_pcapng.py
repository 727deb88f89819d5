import struct
from random import Random

import pytest

from pubsub_udp.capture import pcapng
from pubsub_udp.capture.files import inspect
from pubsub_udp.capture.frames import NO_TIME
from pubsub_udp.capture.storage import open_file
from tests.capture.building import EPOCH_NS, ETHERNET, Blocks, pcapng_bytes, udp
from tests.capture.reading import WHOLE, datagrams_of, entry_of, payloads_of

LITTLE, BIG = Blocks("<"), Blocks(">")
START = LITTLE.section() + LITTLE.interface()
GOOD = LITTLE.packet(EPOCH_NS, udp(b"good"))
ETHERNET_HEADER = bytes(12) + b"\x08\x00"


@pytest.fixture
def write(tmp_path):
    def write(*parts):
        (tmp_path / "a").write_bytes(b"".join(parts))
        return tmp_path / "a"

    return write


def mixed_file(seed):
    """Sections of both byte orders, with interfaces that appear late. Also each packet's time and payload."""
    random = Random(seed)
    parts, expected = [], []
    for blocks in (LITTLE, BIG, BIG, LITTLE):
        parts.append(blocks.section())
        interfaces = []
        for _ in range(15):
            if not interfaces or random.random() < 0.2:
                link, digits = random.choice([ETHERNET, 101]), random.choice([3, 6, 9])
                interfaces.append((ETHERNET_HEADER if link == ETHERNET else b"", 10 ** (9 - digits)))
                parts.append(blocks.interface(link, digits))
            if random.random() < 0.2:
                parts.append(blocks.block(random.choice([4, 5, 10, 0xBAD]), random.randbytes(40)))
            number = random.randrange(len(interfaces))
            header, tick_ns = interfaces[number]
            time_ns, payload = EPOCH_NS + len(parts) * 10**6, random.randbytes(random.randrange(200))
            block = random.choice([blocks.packet, blocks.obsolete_packet])
            parts.append(block(time_ns // tick_ns, header + udp(payload), number))
            expected.append((len(expected) + 1, time_ns, payload))
    return parts, expected


@pytest.mark.parametrize("split_size", [41, 333, 2000, WHOLE])
def test_sections_and_late_interfaces_are_followed_at_any_split_size_in_two_surveys(write, split_size):
    parts, expected = mixed_file(split_size)
    rounds = []
    found = datagrams_of(write(*parts), split_size, rounds)
    assert [(seen.frame, seen.time_ns, seen.payload) for seen in found] == expected
    assert len(rounds) <= 2


def test_an_ordinary_file_is_surveyed_once(write):
    rounds = []
    assert len(datagrams_of(write(START, GOOD * 50), 500, rounds)) == 50
    assert len(rounds) == 1


def test_a_split_is_read_in_chunks_also_past_a_block_larger_than_one(write, monkeypatch):
    monkeypatch.setattr(pcapng, "CHUNK_SIZE", 500)
    parts, expected = mixed_file(0)
    path = write(*parts, LITTLE.block(10, bytes(600_000)), START, GOOD)
    assert payloads_of(path) == payloads_of(path, 200_000) == [row[2] for row in expected] + [b"good"]


@pytest.mark.parametrize("split_size", [400, WHOLE])
def test_a_section_header_may_be_long(write, split_size):
    path = write(BIG.section(comment=b"x" * 40_000), BIG.interface(), BIG.packet(1, udp(b"a")) * 20)
    assert payloads_of(path, split_size * 20) == [b"a"] * 20


@pytest.mark.parametrize("split_size", [301, 1000, 4001])
@pytest.mark.parametrize("inner_order", "<>")
def test_a_payload_that_is_itself_a_pcapng_fools_only_a_first_guess(write, split_size, inner_order):
    inner = pcapng_bytes([(EPOCH_NS, udp(b"inner"))] * 12, inner_order)
    rounds = []
    path = write(pcapng_bytes([(EPOCH_NS, udp(inner))] * 12))
    found = datagrams_of(path, split_size, rounds)
    assert [(seen.frame, seen.payload) for seen in found] == [(frame, inner) for frame in range(1, 13)]
    assert len(rounds) == 1

    file = inspect(str(path))
    with open_file(file.location) as stored:
        guess, _ = file.format.guess_record(stored, file.format.first_record + 1, file.size)
    assert guess < file.format.first_record + len(inner)


@pytest.mark.parametrize(
    ("resolution", "offset", "ticks", "time_ns"),
    [
        (None, 0, 1_700_000_000_000_001, EPOCH_NS + 1000),
        (9, 0, EPOCH_NS + 1, EPOCH_NS + 1),
        (0, -5, 1_700_000_005, EPOCH_NS),
        (12, 1_700_000_000, 123_456_789_999, EPOCH_NS + 123_456_789),
        (0x80 | 32, 0, 1_700_000_000 << 32 | 3 << 30, EPOCH_NS + 750_000_000),
        (6, 0, 2**64 - 1, NO_TIME),
    ],
)
def test_an_interfaces_resolution_and_offset_give_exact_times(write, resolution, offset, ticks, time_ns):
    path = write(
        BIG.section(), BIG.interface(resolution=resolution, offset=offset), BIG.packet(ticks, udp(b""))
    )
    assert [seen.time_ns for seen in datagrams_of(path)] == [time_ns]


@pytest.mark.parametrize("split_size", [30, WHOLE])
def test_a_simple_packet_has_no_time_and_its_interfaces_snap_length(write, split_size):
    simple = LITTLE.simple_packet(udp(b"abcdefgh"), snap_length=30)
    path = write(LITTLE.section(), LITTLE.interface(snap_length=30), simple, GOOD)
    assert [seen[-2:] for seen in datagrams_of(path, split_size)] == [(8, b"ab"), (4, b"good")]
    entry = entry_of(path, split_size)
    assert (entry["first_ns"], entry["last_ns"]) == (None, EPOCH_NS)


@pytest.mark.parametrize("split_size", [50, WHOLE])
def test_frames_that_cannot_be_looked_into_are_named_while_the_rest_are_read(write, split_size):
    strange = [LITTLE.packet(0, udp(b"?"), interface) for interface in (1, 2)]
    entry = entry_of(write(START, LITTLE.interface(239), *strange, GOOD), split_size)
    assert (entry["frames"], entry["udp_datagrams"]) == (3, 1)
    assert entry["problem"] == (
        "link type 239 (NFLOG) is not supported; its frames were passed over; "
        "packets of an interface that the file does not describe were passed over"
    )


@pytest.mark.parametrize("split_size", [50, WHOLE])
@pytest.mark.parametrize(
    ("block", "fault"),
    [
        (struct.pack("<III", 6, 2**32 - 4, 0), "claims 4294967292 bytes"),
        (struct.pack("<III", 1, 2**31, 0), "claims 2147483648 bytes"),
        (bytes(12), "claims 0 bytes"),
        (LITTLE.block(1, b""), "claims 12 bytes"),
        (GOOD[:-4] + bytes(4), "does not end with the length that it starts with"),
        (GOOD[:20] + b"\xff" * 4 + GOOD[24:], "claims 4294967295 bytes, more than its block holds"),
        (LITTLE.section().replace(b"\x4d\x3c", b"??"), "is a section header without a byte order"),
        (LITTLE.section(version=2), "starts a section of pcapng version 2, which is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_block_is_named_and_ends_the_reading(write, block, fault, split_size):
    entry = entry_of(write(START, GOOD, block, GOOD * 5), split_size)
    assert entry["frames"] == 1
    assert entry["problem"] == f"the record at offset {len(START + GOOD)} {fault}; the rest was not read"


@pytest.mark.parametrize(
    "last", [GOOD, LITTLE.interface(), BIG.section()], ids=["packet", "interface", "section"]
)
def test_a_file_may_be_cut_off_anywhere(write, last):
    for kept in range(1, len(last)):
        entry = entry_of(write(START, GOOD, last[:kept]))
        assert entry["frames"] == 1
        assert entry["problem"] == f"the last record, at offset {len(START + GOOD)}, is cut off"


@pytest.mark.parametrize("seed", range(25))
def test_random_damage_gives_the_same_at_any_split_size(write, seed):
    random = Random(seed)
    content = bytearray(b"".join(mixed_file(seed)[0]))
    for _ in range(20):
        content[random.randrange(len(content))] = random.randrange(256)
    path = write(content)
    assert entry_of(path, 1500) == entry_of(path)
