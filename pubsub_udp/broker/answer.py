"""What comes of a request."""

from typing import Final

from pubsub_udp.wire.control import Code

Answer = tuple[Code, str]  # the text is a refusal's reason, or a command's reply
DONE: Final[Answer] = Code.OK, ""
