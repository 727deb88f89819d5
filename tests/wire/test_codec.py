"""Checks every generated codec against construct, which interprets the same layout."""

import importlib
import pkgutil
import struct
from random import Random
from types import UnionType
from typing import Union, get_args, get_origin, get_type_hints

import construct as c
import pytest

from pubsub_udp import wire
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import control, copies, handshake, peering
from pubsub_udp.wire.codec import Codec

MODULES = [
    importlib.import_module(each.name) for each in pkgutil.iter_modules(wire.__path__, "pubsub_udp.wire.")
]
CODECS = {name: each for module in MODULES for name, each in vars(module).items() if isinstance(each, Codec)}
OWN_ERROR_TEXTS = {
    control.OUTCOME: {"a MESSAGE is too short for its request and code", "a MESSAGE ends inside its text"},
    control.CREDIT: {"a CREDIT is too short for its limit"},
    copies.COPY: {"a COPY is too short for its header"},
    copies.PROBE: {"a PROBE or HELD is too short"},
    peering.RECEIPT: {"a RECEIPT is shorter than its count says"},
}


def random_body(layout, random):
    """Return valid bytes for the layout. They are made without a codec, and often have extreme values."""
    match layout:
        case c.Struct():
            return b"".join(random_body(member, random) for member in layout.subcons)
        case c.StringEncoded():
            text = "".join(random.choices("a/\0é€😀", k=random.choice([0, 1, 9]))).encode()
            return layout.subcon.build(text)
        case c.Prefixed():
            return layout.build(random.randbytes(random.choice([0, 1, 20])))
        case c.FocusedSeq():
            count, items = random.choice([0, 1, 3]), layout.subcons[1].subcon.subcon
            prefix = layout.subcons[0].subcon.subcon.build(count)
            return prefix + b"".join(random_body(items, random) for _ in range(count))
        case c.Select():
            return random_body(random.choice(layout.subcons), random)
        case c.Subconstruct():
            return random_body(layout.subcon, random)
    size = random.randrange(20) if layout is c.GreedyBytes else layout.sizeof()
    return random.choice([bytes(size), b"\xff" * size, random.randbytes(size)])


def parse(codec, body):
    parsed = codec.layout.parse(body)
    if hasattr(codec.value_type, "_fields"):
        return codec.value_type(**{name: parsed[name] for name in codec.value_type._fields})
    values = tuple(parsed[member.name] for member in codec.layout.subcons)
    return values if len(values) > 1 else values[0]


def build(codec, value):
    if hasattr(codec.value_type, "_fields"):
        return codec.layout.build(value._asdict())
    names = [member.name for member in codec.layout.subcons]
    return codec.layout.build(dict(zip(names, value if len(names) > 1 else [value], strict=True)))


def with_types(value):
    """Spell a value out so that True differs from 1, and a named tuple from a plain one."""
    if isinstance(value, list):
        return [with_types(each) for each in value]
    return type(value), tuple(map(with_types, value)) if isinstance(value, tuple) else value


def has_type(value, kind):
    """Compiled code raises TypeError for a field that is not of its declared type, such as 0 for a bool."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(has_type(value, each) for each in arguments)
    if origin is tuple and ... not in arguments:
        return isinstance(value, tuple) and all(map(has_type, value, arguments))
    if origin:
        return isinstance(value, origin) and all(has_type(each, arguments[0]) for each in value)
    fields = get_type_hints(kind) if hasattr(kind, "_fields") else {}
    return isinstance(value, kind) and all(has_type(getattr(value, name), fields[name]) for name in fields)


def assert_decodes_as_construct_does(codec, body):
    try:
        expected = parse(codec, body)
    except (c.ConstructError, UnicodeDecodeError) as error:
        usual = f"bad {codec.value_type.__name__} body: {' '.join(str(error).split())}"
        with pytest.raises(MalformedPacket) as refusal:
            codec.decode(body)
        assert str(refusal.value) in OWN_ERROR_TEXTS.get(codec, {usual})
    else:
        assert with_types(codec.decode(body)) == with_types(expected)


def test_the_search_finds_the_codecs():
    tables = control.REQUEST_CODECS | peering.CODECS | copies.CODECS
    assert {*tables.values(), *OWN_ERROR_TEXTS, handshake.RTS} <= set(CODECS.values())


@pytest.mark.parametrize("name", CODECS)
def test_a_codec_agrees_with_construct_on_valid_values(name):
    codec, random = CODECS[name], Random(name)
    for _ in range(40):
        body = random_body(codec.layout, random)
        value = parse(codec, body)
        assert with_types(codec.decode(body)) == with_types(value)
        assert codec.encode(value) == build(codec, value)
        assert has_type(value, codec.value_type)


@pytest.mark.parametrize("name", CODECS)
def test_a_codec_agrees_with_construct_on_truncated_extended_and_mutated_bodies(name):
    codec, random = CODECS[name], Random(name)
    for _ in range(3):
        body = random_body(codec.layout, random) + random.randbytes(9)
        for size in range(len(body) + 1):
            assert_decodes_as_construct_does(codec, body[:size])
        for _ in range(60):
            mutated = bytearray(body)
            for _ in range(random.randint(1, 3)):
                mutated[random.randrange(len(body))] = random.choice([0, 1, 0xFF, random.randrange(256)])
            assert_decodes_as_construct_does(codec, bytes(mutated))


@pytest.mark.parametrize("ttl_us", [None, -1, 1 << 64])
def test_an_optional_number_that_does_not_fit_is_left_out_as_construct_does(ttl_us):
    command = control.Command(1, "echo", b"", ttl_us)
    assert control.COMMAND.encode(command) == build(control.COMMAND, command)


@pytest.mark.parametrize("change", [{"name": "x" * 256}, {"credit": 1 << 32}, {"cookie": b"short"}])
def test_a_value_that_does_not_fit_its_field_is_never_cut_or_padded(change):
    with pytest.raises((struct.error, ValueError)):
        handshake.CTS.encode(handshake.Cts(0, **change))


def test_functions_are_generated_once_even_for_a_caller_that_kept_the_first_ones():
    codec = Codec(int, c.Struct("limit" / c.Int8ub))
    encode, decode = codec.encode, codec.decode
    assert decode(encode(7)) == 7
    generated = codec.encode, codec.decode
    assert decode(encode(8)) == 8
    assert (codec.encode, codec.decode) == generated != (encode, decode)


@pytest.mark.parametrize("field", [c.ZigZag, c.Int16ul, c.Optional(control.NAME)])
def test_a_layout_that_the_generator_does_not_know_is_refused(field):
    codec = Codec(int, c.Struct("field" / field))
    with pytest.raises(TypeError, match="no codec"):
        codec.encode(1)
    with pytest.raises(TypeError, match="no codec"):
        codec.decode(b"\1\1")
