"""Serve the sensors' latest readings over HTTP, and pass commands on to the sensors.

    pip install fastapi uvicorn
    pubsub-udp broker --history 1
    uvicorn examples.service:app

    curl localhost:8000/readings
    curl localhost:8000/sensors/a/commands --json '{"action": "calibrate"}'

The broker's history gives a service that has just started each topic's last reading.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Annotated

from fastapi import FastAPI, HTTPException, Path, Request
from pydantic import BaseModel, Field

from pubsub_udp import PubSubError, aio

CONFIRM_SECONDS = 2
COMMAND_TTL = 60  # A command that has been on its way for longer is dropped.


class Reading(BaseModel):
    value: str
    sensor: str
    time: datetime


class Command(BaseModel):
    action: str = Field(max_length=1000)


latest: dict[str, Reading] = {}


async def keep_latest(subscription: aio.Subscription) -> None:
    async for message in subscription:
        latest[message.topic] = Reading(
            value=message.payload.decode(errors="replace"),
            sensor=message.publisher,
            time=datetime.fromtimestamp(message.time, UTC),
        )


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, aio.Client]]:
    async with (
        aio.connect(key_file=os.environ.get("PUBSUB_UDP_KEY_FILE")) as client,
        asyncio.TaskGroup() as tasks,
    ):
        subscription = await client.subscribe("sensors/#", history=1)
        async with subscription:  # Closing it ends the task.
            tasks.create_task(keep_latest(subscription))
            yield {"client": client}


app = FastAPI(lifespan=lifespan)


@app.get("/readings")
async def readings(request: Request) -> dict[str, Reading]:
    """Return the latest reading of each topic, unless newer ones may be missing."""
    if not request.state.client.is_connected:
        raise HTTPException(503, f"the connection to the broker is {request.state.client.state}")
    return latest


@app.post("/sensors/{sensor}/commands", status_code=202)
async def send_command(
    request: Request, sensor: Annotated[str, Path(pattern=r"^[\w-]{1,50}$")], command: Command
) -> None:
    """Publish the command, and answer once the broker has confirmed it."""
    client: aio.Client = request.state.client
    try:
        await client.wait_connected(CONFIRM_SECONDS)
        await client.publish(f"commands/{sensor}", command.action, ttl=COMMAND_TTL)
        await client.flush(CONFIRM_SECONDS)
    except PubSubError as error:
        raise HTTPException(503, str(error)) from None
