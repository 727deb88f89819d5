"""Opens a client's spool on this machine, and sends what it can when the client's block ends."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

from pubsub_udp import clock
from pubsub_udp.arguments import check_path, parse_size
from pubsub_udp.client.spool.options import DEFAULT_SIZE, SpoolOptions
from pubsub_udp.client.spool.publisher import Spool
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.spool.sqlite import SqliteSpool
from pubsub_udp.store.machine import Machine, read_boot_id

FIRST_CONTACT: Final = 3.0  # A block that ends sooner gives a broker so long to answer.
CHECK_INTERVAL: Final = 0.05


@contextmanager
def open_spool(
    folder: FilePath, size: float | str | None, overflow: str | None, sync: bool
) -> Iterator[tuple[Spool, str | None]]:
    """Yield the spool, and the name of the client that used it last."""
    check_path("spool", folder)
    if not os.fspath(folder):
        raise InvalidArgument("--spool (spool=) needs a folder, and is empty")
    limit = parse_size("--spool-size (spool_size=)", size) if isinstance(size, str) else size
    options = SpoolOptions(
        DEFAULT_SIZE if limit is None else limit, "drop" if overflow is None else overflow, sync
    )
    machine = Machine(clock, read_boot_id(), shutil.disk_usage)
    with closing(
        SqliteSpool(Path(os.path.expanduser(os.fsdecode(folder))), machine, options.sync)
    ) as storage:
        yield Spool(storage, options, machine.boot_id, clock.time, clock.monotonic()), storage.last_name


async def send_what_can_go(runner: ClientRunner) -> None:
    """Wait for as long as a broker takes the spool's messages. The rest stays for the next opening."""
    node, loop = runner.node.windowed("spool"), runner.loop
    publisher = node.spool
    assert publisher

    def may_yet_connect() -> bool:
        is_hopeless = node.reachability.port_closed or node.reachability.send_errors.by_address
        patience = min(FIRST_CONTACT, runner.timeout)
        is_early = clock.monotonic() < publisher.opened_at + patience
        return runner.state == "connecting" and is_early and not is_hopeless

    progress, progress_at = publisher.progress(), loop.time()
    while publisher.busy and (node.is_connected or may_yet_connect()):
        if progress != (progress := publisher.progress()):
            progress_at = loop.time()
        elif loop.time() - progress_at >= runner.timeout:
            break
        with loop.move_on_after(CHECK_INTERVAL):
            await runner.changed(publisher)
    publisher.check_kept()
    if publisher.busy:
        runner.check()  # An absent broker or a refused key is no error here, but a damaged spool is.
