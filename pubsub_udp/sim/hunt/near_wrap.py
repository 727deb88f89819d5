"""Start connections as if they had run for years: just before their counters wrap, or outgrow 32 bits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Final
from unittest.mock import patch

from pubsub_udp.transport import noise, numbering
from pubsub_udp.wire.header import SEQUENCE_MASK

FIRST_NUMBER: Final = (1 << 32) - 20
FIRST_SEALED_NUMBER: Final = (1 << noise.GENERATION_BITS) - 20  # where the keys are renewed


@contextmanager
def near_wrap(is_sealed: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(numbering, "FIRST_SEQUENCE", SEQUENCE_MASK - 3))
        stack.enter_context(
            patch.object(numbering, "FIRST_NUMBER", FIRST_SEALED_NUMBER if is_sealed else FIRST_NUMBER)
        )
        yield
