"""What looks public is public: it is in the manual, and the other clients have it too."""

import inspect
import re
from pathlib import Path

import pytest

import pubsub_udp
from pubsub_udp import aio, blocking

MANUAL = (Path(__file__).parents[2] / "docs" / "reference" / "python-api.md").read_text()


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


async def test_every_public_name_is_in_the_manual(broker):
    async with pubsub_udp.connect(broker) as client:
        names = public(broker) | public(client) | public(await client.subscribe("t"))
    names |= public(pubsub_udp) | public(aio.Client) | set(inspect.signature(pubsub_udp.connect).parameters)
    assert names - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL)))) == set()


def test_dir_shows_the_names_that_are_imported_on_first_use():
    assert public(pubsub_udp) == {*pubsub_udp.__all__, "aio", "blocking"}


@pytest.mark.parametrize("module", [aio, blocking])
def test_each_client_has_the_same_calls_with_the_same_arguments(module):
    assert public(module.Client) - {"start_serving"} == public(pubsub_udp.Client)
    for name, member in inspect.getmembers(pubsub_udp.Client, inspect.isfunction):
        if not name.startswith("_") and name != "serve":
            assert (
                inspect.signature(getattr(module.Client, name)).parameters
                == inspect.signature(member).parameters
            )


def test_the_blocking_subscription_has_the_same_calls():
    assert public(blocking.Subscription) ^ public(pubsub_udp.Subscription) == {"aclose", "close", "receive"}


def test_a_misspelt_keyword_of_a_broker_is_named():
    with pytest.raises(pubsub_udp.InvalidArgument, match="no option 'peer'; did you mean 'peers'"):
        pubsub_udp.Broker(peer="127.0.0.1:9")


async def test_commas_separate_addresses_as_in_the_environment(broker):
    both = f"{broker.address},{broker.address}"
    async with pubsub_udp.connect(both) as one, pubsub_udp.connect([both]) as other:
        assert await one.topics() == await other.topics() == []


def test_a_switch_of_a_broker_takes_no_text():
    with pytest.raises(pubsub_udp.InvalidArgument, match="open must be True or False, not 'no'"):
        pubsub_udp.Broker("127.0.0.1:0", open="no")
