"""The Python API keeps all that api_python.txt lists, and has nothing public besides."""

import inspect
from contextlib import ExitStack
from dataclasses import asdict

import pytest
import trio

import pubsub_udp
from pubsub_udp import analysis, blocking
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.runtime.config import KEYWORDS
from tests.released.listings import check, differences

LISTING = "api_python.txt"
PROTOCOLS = {f"__{a}{name}__" for a in ("", "a") for name in ("enter", "exit", "iter", "next")}
MADE_BY_US = ("Client", "Subscription", "Service")  # so their constructors are private


@pytest.fixture(scope="module")
def instances():
    """Attributes that are set in `__init__` show only on an object."""

    def use_blocking(address):
        with ExitStack() as stack:
            client = stack.enter_context(blocking.connect(address))
            return [client, client.subscribe("t"), client.serve("c", bytes)]

    async def use():
        async with pubsub_udp.Broker("127.0.0.1:0") as broker, pubsub_udp.connect(broker) as client:
            others = await trio.to_thread.run_sync(use_blocking, broker.address)
            return [broker, client, await client.subscribe("t"), pubsub_udp.Unconfirmed(""), *others]

    return {type(each): each for each in trio.run(use)}


def of_function(path, function):
    """The required parameters share a line, so that a new one breaks it."""
    inner = inspect.unwrap(function)
    kinds = {
        "async with": inspect.isasyncgenfunction(inner),
        "with": inspect.isgeneratorfunction(inner),
        "await": inspect.iscoroutinefunction(inner),
        "call": True,
    }
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for place, each in enumerate(parameters, 1):
        kind = each.kind.description
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}: {kind}"
        elif each.default is each.empty:
            required.append(each.name if each.kind == each.POSITIONAL_OR_KEYWORD else f"{each.name} {kind}")
        else:
            where = kind if each.kind == each.KEYWORD_ONLY else f"{kind} {place}"
            yield f"{path}: {each.name}={each.default!r}, {where}"
    yield f"{path}: {next(kind for kind, holds in kinds.items() if holds)} ({', '.join(required)})"


def of_class(path, cls, instance):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("pubsub_udp")]
    yield f"{path}: class"
    if issubclass(cls, Exception):
        yield from (f"{path}: derives from {base.__name__}" for base in cls.__mro__[1:-2])
    elif cls.__name__ not in MADE_BY_US:
        yield from of_function(path, cls)
    names = {name for each in ours for name in vars(each)} | set(getattr(instance, "__dict__", ()))
    yield from (f"{path}.{name}: defined" for name in names & PROTOCOLS)
    for name in (name for name in names if not name.startswith("_")):
        if inspect.isfunction(member := getattr(cls, name, None)):
            yield from of_function(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}: attribute"


def facts(instances):
    for module in (pubsub_udp, blocking, analysis):
        for name in module.__all__:
            path, thing = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(thing):
                yield from of_class(path, thing, instances.get(thing))
            else:
                yield from of_function(path, thing)
    yield from (f"pubsub_udp.Broker: takes {name}" for name in KEYWORDS)
    for name, default in asdict(BrokerSettings()).items():
        if name not in ("name", "classic"):  # these two follow from the address
            yield f"pubsub_udp.Broker: {name} is {default!r} by default"
    yield from (
        f"pubsub_udp.Client.statistics: key {key}" for key in instances[pubsub_udp.Client].statistics()
    )
    yield from (f"pubsub_udp.analysis.read_packets: column {each.name} {each.type}" for each in PACKETS)


def test_the_api_is_as_listed(instances):
    check(LISTING, facts(instances))


async def with_a_new_option(self, name, force=False): ...
async def with_a_new_requirement(self, name, force): ...
async def with_another_name(self, client): ...
async def with_a_keyword_only(self, *, name): ...
def without_await(self, name): ...


def test_a_new_option_breaks_nothing_but_has_to_be_listed(instances, monkeypatch):
    monkeypatch.setattr(pubsub_udp.Client, "evict", with_a_new_option)
    new = ["pubsub_udp.Client.evict: force=False, positional or keyword 2"]
    assert differences(LISTING, facts(instances)) == ([], new)


@pytest.mark.parametrize(
    "changed", [None, with_a_new_requirement, with_another_name, with_a_keyword_only, without_await]
)
def test_a_change_that_would_break_a_caller_is_caught(instances, monkeypatch, changed):
    monkeypatch.delattr(pubsub_udp.Client, "evict")
    if changed:
        monkeypatch.setattr(pubsub_udp.Client, "evict", changed, raising=False)
    with pytest.raises(AssertionError, match=r"no longer hold:\s+pubsub_udp.Client.evict: await \(name\)"):
        check(LISTING, facts(instances))


def test_an_error_that_leaves_its_family_is_caught(instances, monkeypatch):
    monkeypatch.setattr(pubsub_udp, "Evicted", type("Evicted", (pubsub_udp.PubSubError,), {}))
    assert differences(LISTING, facts(instances)) == (["pubsub_udp.Evicted: derives from Refused"], [])


def test_an_attribute_that_is_public_by_accident_is_caught(instances, monkeypatch):
    monkeypatch.setattr(instances[pubsub_udp.Broker], "core", None, raising=False)
    with pytest.raises(
        AssertionError, match=r"add them to api_python.txt:\s+pubsub_udp.Broker.core: attribute"
    ):
        check(LISTING, facts(instances))
