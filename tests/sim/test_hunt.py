import pytest

from pubsub_udp.broker.feed import Feed
from pubsub_udp.broker.journal.ledger import Ledger
from pubsub_udp.broker.network.core import Network
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.client import inbox
from pubsub_udp.sim.hunt.trial import Trial
from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.transport.cursors import Position
from pubsub_udp.transport.received import ReceivedDatagrams
from pubsub_udp.transport.rtt import RoundTrip

FOUND_FAULTS = [142, 175, 525, 997, 1426, 1430, 2139, 3227, 5388, 7427]


@pytest.mark.parametrize("seed", [*range(30), *FOUND_FAULTS])
def test_every_promise_is_kept(seed):
    Trial(seed).run()


def test_a_seed_replays_exactly():
    def outcome():
        trial = Trial(3)
        trial.run()
        return trial.scene.overlay.now, [each.reader.arrival_times for each in trial.scene.workload.watchers]

    assert outcome() == outcome()


def skip_deduplication(patch):
    class Forgetful(inbox.Cursors):
        def of(self, stream, now):
            return Position()

    patch.setattr(inbox, "Cursors", Forgetful)


def confirm_too_early(patch):
    append = Ledger.append
    patch.setattr(Ledger, "append", lambda self, *arguments: append(self, *arguments[:-1], None))


def drop_in_silence(patch):
    drop = Feed.drop_oldest
    patch.setattr(Feed, "drop_oldest", lambda self, *arguments: (drop(self, *arguments), self._gaps.clear()))


def never_drop(patch):
    patch.setattr(Subscription, "_shed", lambda self, now: None)


def resend_late(patch):
    patch.setattr("pubsub_udp.transport.loss.LossDetector.take_lost", lambda self, now: [])
    patch.setattr(RoundTrip, "probe_timeout", property(lambda self: 0.6, lambda *_: None), raising=False)


def count_duplicates_as_new(patch):
    add = ReceivedDatagrams.add

    def miscount(self, *arguments):
        is_new = add(self, *arguments)
        self.received += not is_new
        return is_new

    patch.setattr(ReceivedDatagrams, "add", miscount)


def keep_routes(patch):
    tell = Network.on_presence
    patch.setattr(
        Network, "on_presence", lambda self, member, is_away: is_away is None or tell(self, member, is_away)
    )


PLANTED = [
    (skip_deduplication, "in order, once", lambda plan: plan.shape == "alone" and plan.faults.loss),
    (confirm_too_early, "confirmed means kept", lambda plan: plan.shape == "alone" and plan.has_stores),
    (drop_in_silence, "no silent loss", lambda plan: plan.shape == "alone" and plan.has_small_queues),
    (never_drop, "memory is bounded", lambda plan: plan.shape == "alone" and plan.has_small_queues),
    (resend_late, "loss stays local", lambda plan: plan.shape == "alone" and not plan.faults.loss),
    (count_duplicates_as_new, "a capture tells the truth", lambda plan: plan.faults.duplicate),
    (keep_routes, "convergence", lambda plan: plan.is_routed),
]


@pytest.mark.parametrize(("plant", "promise", "suits"), PLANTED, ids=[each[0].__name__ for each in PLANTED])
def test_a_planted_bug_is_caught_by_its_checker(plant, promise, suits, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(BrokenPromise, match=promise):
        for trial in map(Trial, range(400)):
            if suits(trial.plan):
                trial.run()
