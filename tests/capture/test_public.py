"""Other projects' captures, against what tshark finds in them."""

import json
from pathlib import Path

import pytest

from tests.capture.reading import entry_of

PUBLIC = Path(__file__).parents[3] / "shared" / "captures" / "public"
EXPECTED = json.loads((PUBLIC / "expected.json").read_text()) if PUBLIC.is_dir() else []
FIGURES = ("format", "frames", "udp_datagrams", "udp_payload_bytes", "first_ns", "last_ns")

# `expected.json` has only the outermost UDP, and no radiotap. These figures are tshark's too.
AMENDMENTS = {
    "tunnel_vxlan.pcap": {"udp_datagrams": 0, "udp_payload_bytes": 0, "first_ns": None, "last_ns": None},
    "unsupported_80211_radiotap.pcap": {"supported": True},
}
EXPECTED = [row | AMENDMENTS.get(row["file"], {}) for row in EXPECTED]

pytestmark = pytest.mark.skipif(not EXPECTED, reason="the public captures are not here")


def cases(supported):
    return [pytest.param(row, id=row["file"]) for row in EXPECTED if row["supported"] == supported]


@pytest.mark.parametrize("pieces", [1, 7, 31])
@pytest.mark.parametrize("expected", cases(supported=True))
def test_a_public_capture_gives_tsharks_figures(expected, pieces):
    path = PUBLIC / expected["file"]
    entry = entry_of(path, split_size=path.stat().st_size // pieces + 1)
    assert {name: entry[name] for name in FIGURES} == {name: expected[name] for name in FIGURES}
    assert entry["problem"] is None
    assert entry["udp_datagrams"] + sum(each["frames"] for each in entry["skipped"]) == entry["frames"]


@pytest.mark.parametrize("expected", cases(supported=False))
def test_an_unsupported_one_has_its_format_or_link_type_as_its_problem(expected):
    link_type = expected["link_types"][0].partition("(")[2].rstrip(")")
    cause = f"link type {link_type} " if link_type else f"the {expected['format']} format"
    assert cause in entry_of(PUBLIC / expected["file"])["problem"]
