"""These are the machine's clocks. Timers and ages use `monotonic`, which setting the time does not move."""

import sys
import time as _time
from functools import partial

if sys.platform == "linux":
    # Linux stops CLOCK_MONOTONIC while the host is suspended, so a message would wake up too young.
    monotonic = partial(_time.clock_gettime, _time.CLOCK_BOOTTIME)
    monotonic_ns = partial(_time.clock_gettime_ns, _time.CLOCK_BOOTTIME)
else:
    monotonic = _time.monotonic
    monotonic_ns = _time.monotonic_ns

# This clock leaves a suspend out, and takes half the time to read. It is for the calls made for each message,
# over spans of 2 ms: suspending and resuming take longer than that on this clock too.
awake_time = _time.monotonic


def time() -> float:
    """Return the wall clock, which can step either way."""
    return _time.time()
