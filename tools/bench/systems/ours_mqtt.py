"""This runs our broker with its MQTT listener, for the same paho clients that Mosquitto gets."""

from pathlib import Path

from tools.bench.systems import ours
from tools.bench.systems.mosquitto import idle, publish, subscribe
from tools.bench.systems.ours import READY

__all__ = ["READY", "broker_command", "idle", "publish", "subscribe"]


def broker_command(host: str, port: int, folder: Path, environment: dict[str, str]) -> list[str]:
    return ours.broker_command(host, port, folder, environment | {"BENCH_MQTT": "on"})
