"""The clock that timers and the ages of messages use. Setting the time does not move it."""

import sys
import time
from functools import partial

if sys.platform == "linux":
    # Linux stops CLOCK_MONOTONIC while the host is suspended, so a message would wake up too young.
    monotonic = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    monotonic_ns = partial(time.clock_gettime_ns, time.CLOCK_BOOTTIME)
else:
    monotonic = time.monotonic
    monotonic_ns = time.monotonic_ns
