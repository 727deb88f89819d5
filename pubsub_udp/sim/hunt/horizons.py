"""A horizon is a time after which the product gives up on something. Outages fall on either side of each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final, NamedTuple
from unittest.mock import patch

from pubsub_udp.client import publisher
from pubsub_udp.transport import cursors


class Horizons(NamedTuple):
    stall_time: float
    replay_time: float
    grace: float
    resend_horizon: float
    cursor_lifetime: float
    outages: tuple[float, ...]  # the lengths that scenarios choose from

    @property
    def settings(self) -> dict[str, float]:
        return {"stall_time": self.stall_time, "replay_time": self.replay_time, "grace": self.grace}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Patch the two horizons that are constants of the product."""
        with (
            patch.object(publisher, "RESEND_HORIZON", self.resend_horizon),
            patch.object(cursors, "CURSOR_LIFETIME", self.cursor_lifetime),
        ):
            yield


# Outages pass the three keep-alives, and no other horizon.
FAR: Final = Horizons(5, 30, 30, cursors.RESEND_HORIZON, cursors.CURSOR_LIFETIME, (0.2, 1.5, 5))
# The horizons keep the product's order, but are so near that a trial can pass them all in little time.
NEAR: Final = Horizons(1, 2, 7, 10, 20, (0.2, 1.5, 5, 5, 10, 14, 26))
