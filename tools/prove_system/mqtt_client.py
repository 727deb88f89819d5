"""This plays a job with paho, as a persistent MQTT session."""

import json
import time
from contextlib import suppress
from typing import Any, Final

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from pubsub_udp.runtime.key_files import read_keyring
from tools.prove_system.job import Job
from tools.prove_system.journal import PATTERN

GAPS: Final = "$gaps"
RETRY: Final = 1


class MqttClient:
    """It has one thread and publishes only while connected, or paho would send new messages before old."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_connected = self._has_subscribed = False
        self._unacknowledged: set[int] = set()
        self._paho = Client(CallbackAPIVersion.VERSION2, job.client.name, clean_session=False)
        self._paho.on_connect = self._on_connect
        self._paho.on_subscribe = self._on_subscribe
        self._paho.on_message = self._on_message
        self._paho.on_publish = lambda _, __, identifier, *___: self._unacknowledged.discard(identifier)
        if job.key_file:
            (key,) = read_keyring(job.key_file).by_name.values()
            self._paho.username_pw_set(key.name, key.mqtt_password)
        host, _, port = job.address.partition(":")
        self._paho.connect_async(host, int(port))

    def play(self) -> None:
        job = self._job
        while not job.is_over:
            if self._is_connected and job.has_begun:
                with job.publication() as message:
                    self._unacknowledged.add(self._paho.publish(*message, qos=job.client.qos).mid)
            self._serve(job.pause() if self._is_connected else RETRY)
        while self._unacknowledged:
            self._serve(RETRY)
        job.journal.note("finished")
        while True:
            self._serve(RETRY)

    def _serve(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._paho.socket() is None or self._paho.loop(left):
                self._is_connected = False
                time.sleep(RETRY)
                with suppress(OSError):
                    self._paho.reconnect()

    def _on_connect(self, client: Client, _: object, flags: Any, reason: Any, __: object) -> None:
        self._is_connected = not reason.is_failure
        if self._is_connected and not flags.session_present:
            if self._has_subscribed:
                self._job.journal.note("gap", PATTERN, None, "the MQTT session was lost")
            client.subscribe([(PATTERN, self._job.client.qos), (GAPS, 1)])

    def _on_subscribe(self, *_: object) -> None:
        self._has_subscribed = True
        self._job.journal.note("subscribed")
        self._job.journal.note("ready")

    def _on_message(self, _: Client, __: object, message: MQTTMessage) -> None:
        if message.topic == GAPS:
            gap = json.loads(message.payload)
            self._job.journal.note("gap", gap["topic"], gap["count"], gap["reason"])
        else:
            self._job.journal.note_message(message.topic, bytes(message.payload))
