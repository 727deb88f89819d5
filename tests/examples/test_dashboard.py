"""The dashboard runs MQTT.js in Chromium, against a real broker."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pubsub_udp import blocking
from tests.browser import BROWSER_MARKS, chromium
from tests.processes import PATIENCE
from tests.runtime.mqtt.clients import Paho

FOLDER = Path(__file__).parents[2] / "examples" / "dashboard"
MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = [
    *BROWSER_MARKS,
    pytest.mark.skipif(not (FOLDER / "node_modules").exists(), reason="needs `npm install` in its folder"),
]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def origin():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=FOLDER)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 900, "height": 420})


def test_it_shows_retained_and_live_values_as_text(cli, origin, page, tmp_path):
    broker = cli.broker("--mqtt", "127.0.0.1:0", "--mqtt-ws", "127.0.0.1:0", "--mqtt-origin", origin)
    with Paho(broker.said("MQTT at mqtt://")) as device, blocking.connect(broker.address) as native:
        device.publish("sensors/roof/temperature", "21.5 °C", retain=True)
        page.goto(f"{origin}/?broker=ws://{broker.said('MQTT at ws://')}")
        values = page.locator(".value")
        expect(values).to_have_text(["21.5 °C"])
        expect(page.locator(".when")).to_contain_text("retained")
        for value in (b"60 %", b"61 %"):
            native.publish("sensors/cellar/humidity", value)
        device.publish("sensors/yard/note", MARKUP)
        expect(values).to_have_text(["61 %", "21.5 °C", MARKUP])
        assert page.locator("img").count() == 0
        page.screenshot(path=tmp_path / "dashboard.png")
        device.publish("sensors/roof/temperature", b"", retain=True)
        expect(values).to_have_text(["61 %", MARKUP])


def test_a_page_from_another_origin_is_refused_and_both_sides_name_the_flag(cli, origin, page):
    broker = cli.broker("--mqtt-ws", "127.0.0.1:0")
    page.goto(f"{origin}/?broker=ws://{broker.said('MQTT at ws://')}")
    broker.said(f"--mqtt-origin '{origin}'")
    expect(page.locator("#state")).to_contain_text(f"--mqtt-origin {origin}")
