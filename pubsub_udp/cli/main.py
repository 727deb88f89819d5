"""Find the verb, and turn whatever it raises into one line and an exit status."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import Final, NoReturn

import click

from pubsub_udp import compiled
from pubsub_udp.cli import exits
from pubsub_udp.errors import InvalidArgument, MessageTooLarge, NotAdvertised, PubSubError
from pubsub_udp.text import printable

PROGRAM: Final = "pubsub-udp"
VERBS: Final = (
    "broker",
    "pub",
    "sub",
    "publisher",
    "subscriber",
    "topic",
    "durable",
    "store",
    "spool",
    "request",
    "serve",
    "status",
    "trace",
    "evict",
    "keygen",
    "mqtt-password",
    "relay",
    "analyze",
    "dissector",
    "demo",
    "bench",
    "completion",
)


class _LazyVerbs(click.Group):
    """This group imports only the verb that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _import_verb(cmd_name.replace("-", "_")) if cmd_name in VERBS else None


def _import_verb(name: str) -> click.Command:
    """Import a verb without garbage collection.

    Modules live until the exit, so searching them only costs time.
    """
    gc.disable()
    try:
        verb: click.Command = getattr(import_module(f"pubsub_udp.cli.{name}"), name)
    finally:
        gc.freeze()
        gc.enable()
    return verb


@click.group(PROGRAM, cls=_LazyVerbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    package_name=PROGRAM, message=f"%(prog)s, version %(version)s\ncore: {compiled.describe()}"
)
def verbs() -> None:
    """Reliable publish/subscribe over UDP, measured from its own packet captures.

    \b
    Example, in three terminals:
      pubsub-udp broker
      pubsub-udp sub weather
      pubsub-udp pub weather "rain at noon"
    """


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Python does the same for standard error.
    sys.exit(_run())


def _run() -> int:
    try:
        return verbs.main(prog_name=PROGRAM, standalone_mode=False) or exits.DONE
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return exits.WRONG_USAGE
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else PROGRAM
        return _complain(f"{error.format_message().rstrip('.')}. See `{command} --help`.", exits.WRONG_USAGE)
    except click.ClickException as error:
        return _complain(error.format_message(), exits.FAILED)
    except (click.Abort, KeyboardInterrupt):
        return exits.INTERRUPTED
    except PubSubError as error:
        is_usage = isinstance(error, InvalidArgument) and not isinstance(
            error, MessageTooLarge | NotAdvertised
        )
        return _complain(str(error), exits.WRONG_USAGE if is_usage else exits.FAILED)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise the flush at exit would fail again.
        location = f"{error.filename}: " if error.filename else ""
        return _complain(f"{location}{error.strerror or error}", exits.FAILED)


def _complain(text: str, status: int) -> int:
    click.echo(f"{PROGRAM}: {printable(text)}", err=True)
    return status
