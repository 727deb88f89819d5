"""The driver, with a node and a port that only note what they are asked."""

from time import monotonic

import pytest
import trio
import trio.testing

from pubsub_udp.runtime import driver
from pubsub_udp.runtime.trio.driver import TrioDriver
from pubsub_udp.transport.node import NEVER, Path


class Stage:
    """Both the node and its port."""

    needs_retry = False

    def __init__(self):
        self.story, self.due_at, self._unread, self._owes = [], NEVER, [], False
        self._readable, self._delivered = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()

    def arrive(self):
        self._unread.append((b"", 0, Path(()), 0.0))
        self._readable.unpark()

    async def wait_readable(self):
        await (trio.lowlevel.checkpoint() if self._unread else self._readable.park())

    def read_burst(self):
        reads, self._unread = self._unread, []
        return reads

    def take_refused(self):
        return []

    def send(self, transmits):
        self.story += transmits

    def receive(self, *read):
        self._owes = True

    def poll(self, now):
        said = ["ACK"] * self._owes + ["timer"] * (now >= self.due_at)
        self._owes, self.due_at = False, NEVER if now >= self.due_at else self.due_at
        return said

    def deadline(self):
        return self.due_at

    def wake_waiters(self):
        return bool(self._delivered.unpark_all())

    async def application(self):
        await self._delivered.park()
        self.story.append("application")


async def story_of_three_arrivals(nursery):
    stage = Stage()
    nursery.start_soon(
        TrioDriver(stage, stage, lambda: stage.story and stage.wake_waiters(), stage.wake_waiters).run
    )
    for _ in range(3):
        await trio.testing.wait_all_tasks_blocked()
        nursery.start_soon(stage.application)
        await trio.testing.wait_all_tasks_blocked()
        stage.arrive()
    await trio.testing.wait_all_tasks_blocked()
    return stage.story


@pytest.mark.parametrize(("patience", "third"), [(60, ["application", "ACK"]), (-1, ["ACK", "application"])])
@pytest.mark.plain_only
async def test_the_application_goes_before_the_ack_until_it_proves_slow_twice(
    nursery, monkeypatch, patience, third
):
    monkeypatch.setattr(driver, "LONGEST_WAITERS_TURN", patience)
    monkeypatch.setattr(driver, "WAITERS_FIRST_PAUSE", 60)
    assert await story_of_three_arrivals(nursery) == ["application", "ACK"] * 2 + third


async def test_a_driver_that_blocks_still_reads_keeps_time_and_yields(nursery):
    def block(timeout):
        timeouts.append(timeout)
        if len(timeouts) == 1:
            stage.arrive()
            stage.due_at = monotonic()
        return len(timeouts) == 1

    stage, timeouts = Stage(), []
    with pytest.MonkeyPatch.context() as patch, trio.fail_after(30):
        patch.setattr("pubsub_udp.runtime.trio.driver.BLOCKING_POLL", 0.3)
        nursery.start_soon(TrioDriver(stage, stage).run, lambda: False, block)
        await trio.testing.wait_all_tasks_blocked()
        stage.arrive()
        await trio.testing.wait_all_tasks_blocked()
    assert stage.story == ["ACK", "ACK", "timer"] and max(timeouts) <= 0.3


async def test_a_deadline_that_another_task_sets_is_kept():
    stage = Stage()
    running = TrioDriver(stage, stage)
    with trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(running.run, lambda: bool(stage.story))
            await trio.testing.wait_all_tasks_blocked()
            stage.due_at = monotonic() + 0.01
            running.service()
    assert stage.story == ["timer"]
