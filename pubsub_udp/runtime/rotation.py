"""A rotating capture is limited by `--pcap-seconds`, `--pcap-size` and `--pcap-files`."""

import math
from typing import Any, Final, NamedTuple

from pubsub_udp.arguments import check_number, parse_size, shown
from pubsub_udp.errors import InvalidArgument

MIN_SECONDS: Final = 0.01
MIN_SIZE: Final = 1000  # This refuses `--pcap-size 500`, which tcpdump would take for 500 MB.


class Rotation(NamedTuple):
    """Infinity stands for no limit."""

    seconds: float
    size: float
    files: float


def rotation_of(pcap: object, seconds: object, size: object, files: object) -> Rotation | None:
    """Check the keywords `pcap` and `pcap_*` together. Return None if they ask for no rotation."""
    given = {"pcap_seconds": seconds, "pcap_size": size, "pcap_files": files}
    limits = [math.inf if value is None else rotation_limit(key, value) for key, value in given.items()]
    named = [key for key, value in given.items() if value is not None]
    if not named:
        return None
    if pcap is None:
        raise InvalidArgument(f"{_title(named[0])} needs a capture to rotate: --pcap FILE (pcap=)")
    if seconds is None and size is None:
        raise InvalidArgument(
            f"{_title('pcap_files')} needs {_title('pcap_seconds')} or {_title('pcap_size')},"
            " which say when a new file starts"
        )
    return Rotation(*limits)


def rotation_limit(key: str, value: Any) -> float:
    """Check the value of one `pcap_*` keyword, and return it as a number."""
    limit: float = parse_size(_title(key), value) if key == "pcap_size" and isinstance(value, str) else value
    check_number(key, limit)
    if key == "pcap_seconds" and limit < MIN_SECONDS:
        wanted = f"at least {MIN_SECONDS}"
    elif key == "pcap_size" and limit < MIN_SIZE:
        wanted = f"at least {MIN_SIZE} bytes (500 megabytes are written 500M)"
    elif key == "pcap_files" and (limit < 1 or (limit < math.inf and limit % 1)):
        wanted = "a whole number, at least 1"
    else:
        return limit
    raise InvalidArgument(f"{_title(key)} must be {wanted}, not {shown(value)}")


def _title(key: str) -> str:
    return f"--{key.replace('_', '-')} ({key}=)"
