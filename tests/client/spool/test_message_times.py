import pytest

from pubsub_udp.sim.volume import DATE
from tests.client.spool.sensing import DAY, HOUR, Field

UNSET = -DATE  # This error puts the clock in 1970.


def run_boots(tmp_path, boots, broker_has_clock=True):
    """Publish in each boot but the last, a day apart. Return each message's error and whether it is marked.

    A boot is its clock's error, and whether it reaches the broker before it publishes.
    """
    field = Field()
    field.make_durable("t")
    if not broker_has_clock:  # An earlier release tells no time.
        field.brokers["b"].core.wall_clock = None
    sensor, times = field.offline_sensor(tmp_path / "first"), []
    sensor.kill()
    sensor.folder = tmp_path / "spool"
    for number, (error, is_online) in enumerate(boots, 1):
        sensor.reboot(error)
        sensor.start()
        if is_online:
            field.drain(sensor)
            field.run_for(10)
        field.partition("probe", "b")
        if number < len(boots):
            field.run_for(5)
            sensor.publish("t", b"")
            times.append(field.now)
            sensor.kill()
            field.skip(DAY)
    messages = field.resume("t").messages
    return [(each.time - time, each.time_uncertain) for each, time in zip(messages, times, strict=True)]


@pytest.mark.parametrize(
    "boots",
    [
        pytest.param([(0, False), (0, True)], id="a right clock"),
        pytest.param([(10, False), (10, True)], id="a clock that is a little fast"),
        pytest.param([(0, False), (UNSET, True)], id="a right clock, and then none"),
        pytest.param([(UNSET, True), (UNSET, True)], id="no clock, but a broker"),
        pytest.param([(-HOUR, True), (400 * DAY, True)], id="wrong clocks, but a broker"),
    ],
)
def test_a_time_is_true_where_its_boot_had_a_right_clock_or_reached_a_broker(tmp_path, boots):
    assert run_boots(tmp_path, boots) == [(pytest.approx(0, abs=0.05), False)]


@pytest.mark.parametrize(
    "boots",
    [
        pytest.param([(UNSET, False), (0, True)], id="no clock"),
        pytest.param([(400 * DAY, False), (0, True)], id="a clock in the future"),
        pytest.param([(0, True), (-5 * DAY, False), (0, True)], id="a clock that has gone back"),
        pytest.param([(-DAY, False), (-2 * DAY, True)], id="a clock that stands still between boots"),
        pytest.param([(0, True), (-DAY, True), (-2 * DAY + 60, False), (0, True)], id="one that did before"),
    ],
)
def test_any_other_time_is_marked_and_is_a_sane_guess(tmp_path, boots):
    *earlier, (error, is_uncertain) = run_boots(tmp_path, boots)
    assert is_uncertain and abs(error) < 2.1 * DAY
    assert not any(is_marked for _, is_marked in earlier)


def test_a_broker_that_tells_no_time_leaves_it_to_the_sensors_clock(tmp_path):
    assert run_boots(tmp_path / "a", [(0, False), (0, True)], False) == [(pytest.approx(0, abs=0.05), False)]
    assert run_boots(tmp_path / "b", [(0, False), (UNSET, True)], False)[0][1]


def test_times_are_true_although_the_monotonic_clock_starts_anew_and_the_wall_clock_is_set_late(tmp_path):
    before, times = Field(), []
    before.skip(5000)
    sensor = before.offline_sensor(tmp_path / "first")
    sensor.kill()
    sensor.folder, sensor.clock_error = tmp_path / "spool", UNSET
    sensor.start()
    for number in range(6):  # They span more than one batch's delays can.
        sensor.clock_error = UNSET if number < 3 else 0
        sensor.publish("t", b"")
        times.append(before.now - 7 * DAY)
        before.skip(HOUR / 2)
    sensor.kill()
    after = Field()
    after.brokers["b"].core.wall_clock = lambda: DATE + 7 * DAY + after.now
    reader = after.client("reader", "b").subscribe("t")
    after.drain(after.sensor(tmp_path))
    assert [each.time for each in reader.messages] == pytest.approx(times, abs=0.05)
    assert not any(each.time_uncertain for each in reader.messages)


def test_within_one_boot_no_wall_clock_matters(tmp_path):
    field = Field()
    field.make_durable("t")
    sensor, published_at = field.offline_sensor(tmp_path), field.now
    sensor.publish("t", b"")
    sensor.kill()
    field.skip(7 * DAY)
    sensor.clock_error = UNSET
    sensor.start()
    field.drain(sensor)
    (message,) = field.resume("t").messages
    assert (message.time, message.time_uncertain) == (pytest.approx(published_at, abs=0.05), False)
