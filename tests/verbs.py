import click

from pubsub_udp.cli.main import PROGRAM, verbs


def commands(command=verbs, path=PROGRAM):
    """The program, its verbs and theirs, by what is typed for each."""
    found = {path: command}
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        found |= commands(command.get_command(None, name), f"{path} {name}")
    return found
