"""These scenarios break a broker's disk and its wall clock."""

from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.log.disk_space import PAGE_SIZE
from pubsub_udp.sim.hunt.fault_injector import FaultInjector, Waits
from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.store.schema import DATABASE, WRITE_AHEAD_LOG
from pubsub_udp.store.table_list import HEADER_SIZE
from pubsub_udp.wire.control import DELETE_DURABLE, Code

STEPS: Final = (-40 * 86400.0, -3600.0, 3600.0, 40 * 86400.0)
BACKLOG: Final = [b"%d" % number + bytes(3000) for number in range(4)]
SHORTEST_FULL_DISK: Final = 6.0  # long enough for `DiskReserve` to judge what is written
PATIENCE: Final = 40.0
POLL_INTERVAL: Final = 0.25


def fail_writes(injector: FaultInjector) -> Waits:
    name = injector.random.choice(injector.plan.brokers)
    disk = injector.overlay.disks[name]
    disk.problem = "disk I/O error"
    yield from injector.outage(f"{name}'s disk fails every write")
    disk.problem = None


def fill_disks(injector: FaultInjector) -> Waits:
    """Other programs fill one disk or all. A backlog must then be read or deleted before they let go."""
    random, overlay, home = injector.random, injector.overlay, injector.random.choice(injector.plan.brokers)
    names = random.choice([[home], injector.plan.brokers])
    keeper, sender = (injector.workload.untracked_client(name, home) for name in ("keeper", "sender"))
    injector.waiting += 1
    reader = keeper.subscribe("backlog", durable="backlog", wait=False)
    reader.appetite = 0
    yield from _await(injector, "a subscription is made", lambda: reader.is_answered)
    sender.publish("backlog", BACKLOG)
    yield from _await(injector, "a backlog is confirmed", lambda: sender.is_flushed)

    share = random.choice([0, 0.4, 0.95, 1.02])  # of the reserve
    for name in names:
        injector.volume(name).leave_free(int(share * injector.volume(name).reserve))
    injector.waiting -= 1
    yield from injector.outage(f"{', '.join(names)} have {share:g} of the reserve free", SHORTEST_FULL_DISK)
    injector.waiting += 1
    if random.random() < 0.5:
        reader.appetite = float("inf")
        overlay.wake_all()

        def has_nothing_to_read() -> bool:
            # A subscription that damage has erased is a new one, and those wait for room.
            return not sender.node.publisher.is_settled or (injector.has_corrupted and not reader.is_answered)

        yield from _await(
            injector,
            "a full disk can be read",
            lambda: reader.messages or reader.gaps or has_nothing_to_read(),
        )
    leaving = keeper.unsubscribe(reader)
    yield from _await(injector, "a subscription can be left on a full disk", lambda: leaving.outcome)
    deletion = keeper.node.windowed("command").command(DELETE_DURABLE, b"backlog", overlay.now)
    overlay.wake_all()
    yield from _await(injector, "a backlog can be deleted from a full disk", lambda: deletion.outcome)
    if deletion.outcome and deletion.outcome.code != Code.OK and not injector.has_corrupted:
        raise BrokenPromise(f"room is reserved: deleting from a full disk gave {deletion.outcome}")

    injector.waiting -= 1
    for name in names:
        injector.volume(name).taken = 0
    for client in (keeper, sender):
        client.node.close(overlay.now)
    overlay.wake_all()


def step_clock(injector: FaultInjector) -> Waits:
    name, step = injector.random.choice(injector.plan.brokers), injector.random.choice(STEPS)
    injector.volume(name).clock_error += step
    injector.record(f"{name}'s wall clock steps by {step:g} s")
    yield 0


def restart_with_another_date(injector: FaultInjector) -> Waits:
    """The wall clock steps while the broker runs, or while it is down, with messages still unread."""
    random, name = injector.random, injector.random.choice(injector.plan.brokers)
    volume, step, is_down = injector.volume(name), random.choice(STEPS), random.random() < 0.5
    injector.record(
        f"{name}'s wall clock will step by {step:g} s, while it {'is down' if is_down else 'runs'}"
    )
    volume.clock_error += 0 if is_down else step
    tracked = random.choice(injector.workload.tracked_subscriptions)
    tracked.reader.appetite = 0
    yield from injector.outage(f"{tracked.title} takes nothing", at_most=1.5)
    yield from injector.stop(name)
    volume.clock_error += step if is_down else 0
    yield from injector.start(name)
    yield 1.0
    tracked.reader.appetite = float("inf")
    injector.overlay.wake_all()


def corrupt_store(injector: FaultInjector) -> Waits:
    """A bit flips in the database or its write-ahead log, before the broker stops or while it is down."""
    random, name = injector.random, injector.random.choice(injector.plan.brokers)
    tracked = random.choice(injector.workload.tracked_subscriptions)
    tracked.reader.appetite = 0
    yield from injector.outage(f"{tracked.title} takes nothing", at_most=1.5)
    if is_running := random.random() < 0.3:
        _flip_a_bit(injector, name)
        yield 1.0
    yield from injector.stop(name)
    if not is_running:
        _flip_a_bit(injector, name)
    yield from injector.start(name)
    tracked.reader.appetite = float("inf")
    injector.overlay.wake_all()


def _flip_a_bit(injector: FaultInjector, name: str) -> None:
    """Pick a page, and then a byte that is in use, since most of a small store is empty."""
    random, volume = injector.random, injector.volume(name)
    has_log = (volume.folder / WRITE_AHEAD_LOG).exists() and name not in injector.overlay.brokers
    file = random.choice([DATABASE, WRITE_AHEAD_LOG]) if has_log else DATABASE
    content = (volume.folder / file).read_bytes()
    if file == WRITE_AHEAD_LOG:  # Its bytes differ from run to run, by SQLite's random salt.
        position = random.randrange(len(content.rstrip(b"\0")) // PAGE_SIZE + 1) * PAGE_SIZE
        position = min(position, len(content) - 1)
    else:
        start = random.randrange(0, len(content), PAGE_SIZE)
        page = range(start or HEADER_SIZE, start + PAGE_SIZE)
        position = random.choice([at for at in page if content[at]] or page)
    injector.has_corrupted = True
    injector.record(f"a bit flips in {name}'s {file}, at {position}")
    volume.flip_bit(file, position, random.randrange(8))


def _await(injector: FaultInjector, what: str, condition: Callable[[], object]) -> Waits:
    """Wait for the condition, which must come true in good time once the other scenarios have ended."""
    waited = 0.0
    while not condition():
        waited += POLL_INTERVAL * (injector.unfinished == injector.waiting)
        if waited > PATIENCE:
            raise BrokenPromise(f"room is reserved: it is not so that {what}")
        yield POLL_INTERVAL
