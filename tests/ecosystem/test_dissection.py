from enum import IntEnum

import pytest
from construct import Default, Int8ub, Int16ub, Optional, PrefixedArray, Struct, ZigZag

from pubsub_udp import dissection
from pubsub_udp.wire import control
from pubsub_udp.wire.header import Kind
from pubsub_udp.wireshark.generate import dissector

WITHOUT_BODY = {"HEARTBEAT", "END", "RESET", "CHALLENGE", "RESPONSE"}


def test_every_type_with_a_body_has_its_layout_found():
    lacking = {kind.name for kind in set(Kind) - set(dissection.bodies())} - WITHOUT_BODY
    assert not lacking, "give the layout its type's name, or add the type to WITHOUT_BODY"


def test_a_new_type_and_its_layout_need_no_other_change(monkeypatch):
    layout = Struct("code" / Default(Int8ub, 0), "hops" / Optional(PrefixedArray(Int16ub, control.NAME)))
    members = [*dissection._wire_members(), ("TRACE", layout)]
    monkeypatch.setattr(dissection, "_wire_members", lambda: members)
    monkeypatch.setattr(dissection, "Kind", IntEnum("Kind", {**Kind.__members__, "TRACE": 63}))
    code, hops = dissection.bodies()[63].members
    assert code.value_names[control.Code.LIMIT] == "LIMIT"
    assert (hops.prefix.size, hops.item.prefix.size, hops.item.is_text) == (2, 1, True)
    assert '[63] = { is = "Group", name = "trace"' in dissector()


def test_a_construct_that_cannot_be_described_is_named():
    with pytest.raises(TypeError, match="the field 'size' is a ZigZag"):
        dissection.group("new", Struct("size" / ZigZag))
