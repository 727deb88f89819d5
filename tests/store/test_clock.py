"""No step of the wall clock deletes early, and a message keeps its true time where that can be known."""

import pytest

from tests.broker.storing import numbered, told
from tests.store.volumes import DAY


def restart(world, pause=0.0, step=0.0, reboots=False, **settings):
    world.stop_broker("b")
    world.now += pause
    world.disk.clock_error += step
    world.disk.boots += reboots
    world.start_broker("b", **settings)
    world.run_for(12)


def with_backlog(make_world, step_before=0.0, **options):
    world = make_world()
    world.run_for(1)
    world.disk.clock_error += step_before
    world.make_durable("t", **options)
    publisher = world.client("p", "b")
    world.send_each(publisher, "t", numbered(0, 5))
    publisher.close()
    return world


@pytest.mark.parametrize("reboots", [False, True])
@pytest.mark.parametrize("while_running", [-40 * DAY, 0, 40 * DAY])
@pytest.mark.parametrize("while_stopped", [-40 * DAY, 0, 40 * DAY])
def test_no_step_deletes_messages_or_a_subscription_early(make_world, while_running, while_stopped, reboots):
    world = with_backlog(make_world, while_running, expiry=3600)
    restart(world, 5, while_stopped, reboots)
    restart(world, 5, -while_stopped, reboots)
    reader = world.resume("t", expiry=3600)
    assert (reader.payloads, reader.gaps) == (numbered(0, 5), [])


@pytest.mark.parametrize("step", [-40 * DAY, 0, 40 * DAY])
def test_within_one_boot_the_time_that_the_broker_was_stopped_counts(make_world, step):
    world = with_backlog(make_world)
    restart(world, 29 * DAY, step)
    assert world.unread() == {"d": 5}
    restart(world, 2 * DAY)
    assert told(world.resume("t")) == [("retention", 5)]


def test_retention_goes_on_counting_after_each_reboot(make_world):
    world = with_backlog(make_world)
    for unread in (5, 5, 0):
        restart(world, DAY, reboots=True, retention_age=100)
        world.run_for(30)
        world.send(world.client(f"p{world.now}", "b"), "other", [b"x"])
        assert world.unread() == {"d": unread}


@pytest.mark.parametrize("step_before", [0, 40 * DAY])
def test_a_message_keeps_its_time_across_reboots(make_world, step_before):
    world = with_backlog(make_world, step_before)
    restart(world, DAY, reboots=True)
    restart(world, DAY, reboots=True)
    assert [round(each.time) for each in world.resume("t").messages] == [1] * 5


def test_a_clock_that_is_set_after_the_last_message_still_gives_it_its_time(make_world):
    world = with_backlog(make_world)
    world.disk.clock_error += 40 * DAY
    world.run_for(2)
    restart(world, DAY, reboots=True)
    assert [round(each.time) for each in world.resume("t").messages] == [1] * 5


def test_a_time_to_live_counts_the_time_that_the_machine_was_off(make_world):
    world = make_world()
    world.make_durable("t")
    publisher = world.client("p", "b")
    world.send(publisher, "t", [b"stale"], ttl=60)
    world.send(publisher, "t", [b"fresh"], ttl=7200)
    restart(world, 3600, reboots=True)
    reader = world.resume("t")
    assert (reader.payloads, told(reader)) == ([b"fresh"], [("ttl expired", 1)])
