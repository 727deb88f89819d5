"""The FastAPI service runs under uvicorn, as its docstring says."""

import signal
import sys
from pathlib import Path

import httpx

from pubsub_udp import blocking
from tests.processes import PATIENCE, wait_for

ROOT = Path(__file__).parents[2]


def test_the_service_shows_readings_passes_commands_on_and_outlives_its_broker(cli):
    broker = cli.broker("--history", "1")
    with blocking.connect(broker.address, name="probe-7") as sensor:
        sensor.publish("sensors/a/temp", "20.5")
        commands = sensor.subscribe("commands/a")
        cli.command = [sys.executable, "-m", "uvicorn"]
        service = cli.start("examples.service:app", "--app-dir", str(ROOT), "--port", "0")
        http = httpx.Client(
            base_url=service.said("running on ").split()[0], timeout=PATIENCE, trust_env=False
        )

        def reading():
            return http.get("/readings").json().get("sensors/a/temp", {})

        assert (wait_for(reading)["value"], reading()["sensor"]) == ("20.5", "probe-7")
        sensor.publish("sensors/a/temp", "21.5")
        wait_for(lambda: reading()["value"] == "21.5")
        assert http.post("/sensors/a/commands", json={"action": "calibrate"}).status_code == 202
        assert commands.receive(PATIENCE).payload == b"calibrate"
        assert http.post("/sensors/%23/commands", json={"action": "calibrate"}).status_code == 422
    assert broker.signal(signal.SIGTERM).wait() == 0
    wait_for(lambda: http.get("/readings").status_code == 503)
    assert http.get("/readings").json() == {"detail": "the connection to the broker is reconnecting"}
    http.close()
    service.signal(signal.SIGINT).wait()
    assert "Application shutdown complete" in service.log
