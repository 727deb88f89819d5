import pytest

from pubsub_udp.client.spool.backlog import Backlog
from pubsub_udp.client.spool.boots import Shift
from pubsub_udp.client.spool.publisher import SpooledPublisher
from pubsub_udp.sim.hunt.trial import Trial
from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.spool.sqlite import SqliteSpool


@pytest.mark.parametrize("seed", range(4))
def test_a_spooled_publisher_keeps_its_promises(seed):
    Trial(seed, features=["spool"]).run()


def drop_in_silence(patch):
    drop = SqliteSpool.drop
    patch.setattr(SqliteSpool, "drop", lambda self, keys, counts: drop(self, keys, {}))


def resend_as_another_stream(patch):
    send_as = Backlog.send_as

    def send_with_a_new_id(self, name, keeps_id=True):
        send_as(self, name, keeps_id)
        self.id ^= id(self)

    patch.setattr(Backlog, "send_as", send_with_a_new_id)


def misdate_earlier_boots(patch):
    patch.setattr(
        SpooledPublisher,
        "shift_of",
        lambda self, stream: Shift(-60.0 * (self._clock.boot.number - stream.boot), False),
    )


@pytest.mark.parametrize("plant", [drop_in_silence, resend_as_another_stream, misdate_earlier_boots])
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(BrokenPromise, match=r"^spooled: "):
        for seed in range(200):
            trial = Trial(seed, features=["spool"])
            if trial.plan.shape == "alone" and not (trial.plan.is_sealed or trial.plan.has_stores):
                trial.run()
