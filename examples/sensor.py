"""A sensor that takes its readings whether or not it has a link, and loses none when it is killed.

    python examples/sensor.py /var/lib/probe --broker gateway:50003

Each reading is in the spool when `publish` returns. The client sends the spool whenever it reaches a broker,
and subscribers see the time at which each reading was taken.
"""

import argparse
import asyncio
import json
import logging
import math
import os
import time

from pubsub_udp import aio

TOO_HOT = 24.5


def read_temperature() -> float:
    """Stand in for the hardware, with a temperature that swings once a minute."""
    return round(20 + 5 * math.sin(time.time() * math.tau / 60), 2)


async def main(options: argparse.Namespace) -> None:
    async with aio.connect(
        options.broker,
        name=options.name,
        spool=options.spool,
        spool_size="20M",
        link="metered",
        key_file=os.environ.get("PUBSUB_UDP_KEY_FILE"),
        on_state=lambda state: logging.info("the link is %s", state),
    ) as client:
        taken = 0
        while taken < options.count:
            celsius = read_temperature()
            reading = json.dumps({"celsius": celsius})
            await client.publish(f"sensors/{options.name}/temp", reading)
            if celsius > TOO_HOT:  # An alarm has a topic of its own, so it does not wait for old readings.
                await client.publish(f"alarms/{options.name}", reading, ttl=3600)
            taken += 1
            await asyncio.sleep(options.interval)
    logging.info("%d message(s) wait for the next run", client.spooled)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Publish a temperature, through a spool.")
    parser.add_argument("spool", help="the folder in which readings wait")
    parser.add_argument("--broker", help="HOST:PORT; the default is $PUBSUB_UDP_BROKER, else this machine")
    parser.add_argument("--name", default="probe-7")
    parser.add_argument("--interval", type=float, default=10.0, help="seconds between readings")
    parser.add_argument("--count", type=int, default=math.inf, help="stop after so many readings")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(main(parser.parse_args()))
