"""Runs a spooled sensor and its brokers on virtual time."""

from functools import partial

from pubsub_udp.sim.sensors import Sensor
from tests.broker.storing import Storing

HOUR, DAY = 3600, 86400


class Field(Storing):
    def sensor(self, folder, name="probe", broker="b", secret=None, **options):
        def connect(name=name, **settings):
            client = self.client(name, broker, secret=secret, **settings)
            self.move(client.host, ("probe", client.host.address[1]))
            return client

        sensor = Sensor(self, folder / "spool", connect, **options)
        sensor.start()
        return sensor

    def offline_sensor(self, folder, broker="b", **options):
        self.partition("probe", broker)
        return self.sensor(folder, broker=broker, **options)

    def drain(self, sensor, broker="b"):
        self.partition("probe", broker, cut=False)
        self.run_until(lambda: not sensor.publisher.spooled, 300)
        self.run_for(1)

    def flush(self, sensor):
        self.run_until(partial(sensor.publisher.reached, sensor.publisher.mark()))

    def skip(self, seconds):
        """Let the time pass at once, as if every host were suspended."""
        self.now += seconds
        self.run_for(0.1)

    def lose_confirmations(self, sensor, topic, payloads):
        """Publish so that the broker takes the messages, and the sensor never hears of it."""
        self.run_until(lambda: sensor.client.node.is_connected)
        self.run_for(0.1)
        self.link("b", "probe").cut = True
        publish(sensor, topic, payloads)
        self.run_for(0.5)
        assert sensor.publisher.spooled == len(payloads)


def publish(sensor, topic, payloads, **options):
    for payload in payloads:
        assert sensor.publish(topic, payload, **options)


def numbers(messages):
    return [int(message.payload) for message in messages]
