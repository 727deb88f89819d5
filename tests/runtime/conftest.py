import pytest
import trio

import pubsub_udp
from tests.processes import PATIENCE


@pytest.fixture
async def broker():
    with trio.fail_after(PATIENCE):  # only so that a broken test does not hang
        async with pubsub_udp.Broker("127.0.0.1:0") as running:
            yield running
