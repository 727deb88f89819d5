"""This is a client's process. Its arguments are its system, name, address and folder, and any key file."""

import sys
from pathlib import Path

import pubsub_udp
from tools.prove_system import native_clients
from tools.prove_system.job import Job
from tools.prove_system.systems import SYSTEMS


def running_form() -> str:
    if not (Path(pubsub_udp.__file__).parent / "compiled.py").exists():
        return "released"
    return "compiled" if pubsub_udp.compiled.is_in_use() else "plain"


def main(system: str, name: str, address: str, folder: str, key_file: str | None = None) -> None:
    (client,) = (each for each in SYSTEMS[system].clients if each.name == name)
    job = Job(client, address, Path(folder), key_file)
    job.journal.note("started", text=running_form())
    if client.api == "mqtt":
        from tools.prove_system.mqtt_client import MqttClient  # The first release cannot import this.

        MqttClient(job).play()
    elif client.api == "trio":
        native_clients.play_on_trio(job)
    elif client.api == "asyncio":
        native_clients.play_on_asyncio(job)
    else:
        native_clients.play_blocking(job)


if __name__ == "__main__":
    main(*sys.argv[1:])
