"""`pubsub-udp mqtt-password`"""

import click

from pubsub_udp.errors import ConfigError
from pubsub_udp.runtime.key_files import read_keyring


@click.command("mqtt-password")
@click.argument("file", type=click.Path())
@click.argument("name", required=False)
def mqtt_password(file: str, name: str | None) -> None:
    """Print the password with which an MQTT client uses a key.

    The client's user name is the key's name. For a file with several keys, it prints the password of NAME,
    or else a line for each key with its name, a tab and its password.

    \b
    Example:
      pubsub-udp mqtt-password sensor.key
      pubsub-udp mqtt-password broker.keys sensor
    """
    keys = read_keyring(file).by_name
    if name is None:
        for key in keys.values():
            click.echo(key.mqtt_password if len(keys) == 1 else f"{key.name}\t{key.mqtt_password}")
    elif name in keys:
        click.echo(keys[name].mqtt_password)
    else:
        raise ConfigError(f"{file} has no key named {name!r}")
