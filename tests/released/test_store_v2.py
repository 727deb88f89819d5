"""Folders that version 2 of the store wrote keep opening, whole. Change the code, never these folders.

They hold the same story as those of version 1, so the same tests apply. Their `ballast` files, which are only
reserved room, are left out.
"""

import shutil
from hashlib import sha256
from pathlib import Path

import pytest

from pubsub_udp.store.schema import DATABASE
from tests.released import test_store

RELEASED = Path(__file__).parent / "store_v2"
DIGESTS = {
    "lone": "399d94ab14245eb5d059ef5db26ec6074bc71df78049cb9559e1f316902530b8",
    "routed": "891b4832624254ad0bea1f22ce2d5c9922be8985de20037b8862ffe2038c25b3",
    "ring": "6a1e6830e7ebd363268dc50102e0fe155bafc067da63bc56dd2d6b7d36c5a667",
}

shape = test_store.shape
world = test_store.world


@pytest.fixture
def folder(shape, tmp_path):
    return shutil.copytree(RELEASED / shape, tmp_path / "a")


def test_the_files_are_those_that_were_released(shape):
    assert sha256((RELEASED / shape / DATABASE).read_bytes()).hexdigest() == DIGESTS[shape]


def test_no_row_fails_its_checksum(world):
    assert world.status("a")["store"]["damaged"] == 0


test_topics_and_their_history_are_there = test_store.test_topics_and_their_history_are_there
test_durable_subscriptions_keep_their_terms = test_store.test_durable_subscriptions_keep_their_terms
test_durable_subscriptions_go_on = test_store.test_durable_subscriptions_go_on_from_their_places
test_it_takes_new_messages_behind_the_old = test_store.test_it_takes_new_messages_behind_the_old
test_the_rest_is_there = test_store.test_what_only_running_clients_and_other_members_need_is_there
