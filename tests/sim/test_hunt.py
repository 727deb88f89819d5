import itertools

import pytest

from pubsub_udp.broker.cluster import PresenceEvent
from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.broker.frontends.mqtt.outgoing import Outgoing
from pubsub_udp.broker.frontends.mqtt.publications import Publications
from pubsub_udp.broker.groups.dispatcher import Dispatcher
from pubsub_udp.broker.log.commits import CommitTracker
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.log.storage import StorageQueue
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.client import inbox
from pubsub_udp.client.message import Gap
from pubsub_udp.client.spool.boots import Shift
from pubsub_udp.client.spool.publisher import SpooledPublisher
from pubsub_udp.client.spool.topic import SpooledTopic
from pubsub_udp.cluster.ring.capacity import Capacities
from pubsub_udp.cluster.tree.catch_up import CatchUp
from pubsub_udp.cluster.tree.cluster import TreeCluster
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.unconfirmed_offsets import UnconfirmedOffsets
from pubsub_udp.sim.hunt.horizons import NEAR
from pubsub_udp.sim.hunt.storage_scenarios import fill_disks, restart_with_another_date
from pubsub_udp.sim.hunt.trial import Trial
from pubsub_udp.sim.hunt.workload import ReportedGap
from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.spool.sqlite import SqliteSpool
from pubsub_udp.store.clock import StoreClock
from pubsub_udp.transport.confirmations import Confirmations
from pubsub_udp.transport.credit import CreditWindow
from pubsub_udp.transport.cursors import Position
from pubsub_udp.transport.received import ReceivedDatagrams
from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.wire.abridged import Abridger

FOUND_FAULTS = [
    142,
    175,
    207,
    525,
    882,
    997,
    1272,
    1309,
    1426,
    1430,
    2139,
    2262,
    2451,
    3041,
    3227,
    3300,
    4422,
    5388,
    7427,
    7441,
]


@pytest.mark.parametrize("seed", [*range(30), *FOUND_FAULTS])
def test_every_promise_is_kept(seed):
    Trial(seed, features=()).run()


def test_the_gap_for_a_broker_that_was_cut_off_counts_what_a_spool_has_dropped_too():
    Trial(3464, ["groups", "spool", "mqtt"]).run()


def test_a_seed_replays_exactly():
    def outcome():
        trial = Trial(3)
        trial.run()
        return trial.context.overlay.now, [
            each.reader.arrival_times for each in trial.context.workload.tracked_subscriptions
        ]

    assert outcome() == outcome()


def test_a_gap_stands_only_for_earlier_messages_of_its_topic_and_publisher():
    published = {("p", "t/a"): 3, ("p", "t/b"): 3, ("q", "t/a"): 3}
    messages = [("p", "t/a", 3), ("p", "t/a", 4), ("p", "t/b", 1), ("q", "t/a", 1)]

    def excused(topic, publisher):
        return list(map(ReportedGap(Gap(topic, publisher, "", None), published).covers, messages))

    assert excused("t/a", "p") == [True, False, False, False]
    assert excused("t/#", None) == [True, False, True, True]


def skip_deduplication(patch):
    class Forgetful(inbox.Cursors):
        def of(self, stream, now):
            return Position()

    patch.setattr(inbox, "Cursors", Forgetful)


def confirm_too_early(patch):
    append = CommitTracker.append
    patch.setattr(CommitTracker, "append", lambda self, *arguments: append(self, *arguments[:-1], None))


def drop_in_silence(patch):
    drop = DeliveryQueue.drop_oldest
    patch.setattr(
        DeliveryQueue, "drop_oldest", lambda self, *arguments: (drop(self, *arguments), self._gaps.clear())
    )


def never_drop(patch):
    patch.setattr(Subscription, "_shed", lambda self, now: None)


def resend_late(patch):
    patch.setattr("pubsub_udp.transport.loss.LossDetector.take_lost", lambda self, now: [])
    patch.setattr(RttEstimator, "probe_timeout", property(lambda self: 0.6, lambda *_: None), raising=False)


def count_duplicates_as_new(patch):
    add = ReceivedDatagrams.add

    def miscount(self, *arguments):
        is_new = add(self, *arguments)
        self.received += not is_new
        return is_new

    patch.setattr(ReceivedDatagrams, "add", miscount)


def keep_routes(patch):
    notify = TreeCluster.notify

    def keep(self, event):
        if not isinstance(event, PresenceEvent) or event.is_away is not None:
            notify(self, event)

    patch.setattr(TreeCluster, "notify", keep)


def send_newcomers_no_gap(patch):
    patch.setattr(CatchUp, "_gaps_for_newcomers", lambda self, owed_since: ())


def trust_the_dead(patch):
    patch.setattr(Incarnations, "_report_gap", lambda self, until: None)


def keep_nothing_for_a_peer_that_leaves(patch):
    patch.setattr(UnconfirmedOffsets, "copy_to", lambda self, peers: None)


def return_credit_twice(patch):
    release = CreditWindow.release
    patch.setattr(CreditWindow, "release", lambda self, amount, *rest: release(self, 2 * amount, *rest))


def believe_the_wall_clock(patch):
    start = StoreClock.__init__

    def start_by_the_wall_clock(self, machine, *rest):
        start(self, machine, *rest)
        self._offset = machine.clock.time() - machine.clock.monotonic()

    patch.setattr(StoreClock, "__init__", start_by_the_wall_clock)


def leave_the_ring_when_full(patch):
    patch.setattr(Capacities, "must_stay_out", lambda self, now: self._reservations.is_short)


def store_a_peers_messages_without_room(patch):
    patch.setattr(MessageLog, "must_hold_back", lambda self, topic, size: False)


def queue_without_reserving(patch):
    patch.setattr(StorageQueue, "add_entry", lambda self, *change: self.changes.entries.append(change))


def is_alone_on_a_clean_path(plan):
    return plan.shape == "alone" and not plan.faults.loss and plan.faults.mtu == 1400


def forget_confirmations_at_once(patch):
    take = Confirmations.take
    patch.setattr(Confirmations, "take", lambda self, number: (take(self, number), self.__init__())[0])


def bind_all_streams_alike(patch):
    bind = Abridger._bind
    patch.setattr(
        Abridger,
        "_bind",
        lambda self, source: (self._bindings.setdefault(source, 0), bind(self, (0, b"")))[0],
    )


def forget_what_a_dead_member_held(patch):
    def acknowledge_all(self, member, has_reported):
        for message in list(member.held):
            member.release(message)
            self._source.remove(message)

    patch.setattr(Dispatcher, "_take_back_all", acknowledge_all)


def drop_from_a_spool_in_silence(patch):
    drop = SqliteSpool.drop
    patch.setattr(SqliteSpool, "drop", lambda self, keys, counts: drop(self, keys, {}))


def resend_a_spool_as_another_stream(patch):
    prepare, numbers = SpooledTopic.prepare_oldest, itertools.count()

    def prepare_with_a_new_id(self):
        prepare(self)
        self.id ^= next(numbers)

    patch.setattr(SpooledTopic, "prepare_oldest", prepare_with_a_new_id)


def misdate_earlier_boots(patch):
    patch.setattr(
        SpooledPublisher,
        "shift_of",
        lambda self, stream: Shift(-60.0 * (self._clock.boot.number - stream.boot), False),
    )


def forget_unreleased_messages(patch):
    patch.setattr(Publications, "_stream_of_repeat", lambda self, topic, packet_id: self._stream_for(topic))


def acknowledge_what_is_only_sent(patch):
    patch.setattr(Outgoing, "is_done", property(lambda self: self.position >= len(self.contents.payloads)))


def is_alone_without_keys_or_a_store(plan):
    return plan.shape == "alone" and not (plan.is_sealed or plan.has_stores)


def has_near_horizons_in_a_network(plan):
    return plan.is_routed and plan.horizons is NEAR


PLANTED = [
    (skip_deduplication, "in order, once", lambda plan: plan.shape == "alone" and plan.faults.loss),
    (confirm_too_early, "confirmed means kept", lambda plan: plan.shape == "alone" and plan.has_stores),
    (drop_in_silence, "no silent loss", lambda plan: plan.shape == "alone" and plan.has_small_queues),
    (never_drop, "memory is bounded", lambda plan: plan.shape == "alone" and plan.has_small_queues),
    (resend_late, "loss stays local", is_alone_on_a_clean_path),
    (count_duplicates_as_new, "a capture tells the truth", lambda plan: plan.faults.duplicate),
    (keep_routes, "convergence", lambda plan: plan.is_routed),
    (send_newcomers_no_gap, "no silent loss", has_near_horizons_in_a_network),
    (trust_the_dead, "no silent loss", has_near_horizons_in_a_network),
    (keep_nothing_for_a_peer_that_leaves, "no silent loss", lambda plan: plan.keeps_backlogs),
    (forget_confirmations_at_once, "convergence", lambda plan: plan.shape == "alone" and plan.faults.loss),
    (bind_all_streams_alike, "in order, once|no silent loss", lambda plan: plan.shape == "alone"),
    (return_credit_twice, "assertion in release: more credit", lambda plan: True),
    (
        believe_the_wall_clock,
        "no silent loss.*retention",
        lambda plan: plan.shape == "alone" and plan.has_stores,
    ),
    (leave_the_ring_when_full, "room is reserved", lambda plan: plan.shape == "ring" and plan.has_stores),
    (
        store_a_peers_messages_without_room,
        "room is reserved",
        lambda plan: plan.is_routed and plan.has_stores,
    ),
    (forget_what_a_dead_member_held, "at least once", lambda plan: plan.shape == "alone"),
    (drop_from_a_spool_in_silence, "^spooled: ", is_alone_without_keys_or_a_store),
    (resend_a_spool_as_another_stream, "^spooled: ", is_alone_without_keys_or_a_store),
    (misdate_earlier_boots, "^spooled: ", is_alone_without_keys_or_a_store),
    (forget_unreleased_messages, "^MQTT's", is_alone_without_keys_or_a_store),
    (acknowledge_what_is_only_sent, "^MQTT's", is_alone_without_keys_or_a_store),
    (queue_without_reserving, "assertion in take_job", lambda plan: plan.has_stores),
]

# The search for these starts at a seed that has caught them, because the seeds before it take long.
FIRST_SEEDS = {
    forget_unreleased_messages: 121,
    store_a_peers_messages_without_room: 720,
    leave_the_ring_when_full: 20,
    trust_the_dead: 68,
    drop_in_silence: 67,
    skip_deduplication: 16,
    believe_the_wall_clock: 204,
    never_drop: 203,
    forget_what_a_dead_member_held: 164,
    drop_from_a_spool_in_silence: 80,
    resend_a_spool_as_another_stream: 55,
    misdate_earlier_boots: 45,
}

NEEDED_SCENARIOS = {
    believe_the_wall_clock: {restart_with_another_date},
    leave_the_ring_when_full: {fill_disks},
    store_a_peers_messages_without_room: {fill_disks},
}


IN_COMPILED_CODE = {
    bind_all_streams_alike,
    count_duplicates_as_new,
    drop_in_silence,
    forget_confirmations_at_once,
    never_drop,
    resend_late,
    return_credit_twice,
    skip_deduplication,
    store_a_peers_messages_without_room,
}
CASES = [
    pytest.param(*each, id=each[0].__name__, marks=[pytest.mark.plain_only] * (each[0] in IN_COMPILED_CODE))
    for each in PLANTED
]


@pytest.mark.parametrize(("plant", "promise", "suits"), CASES)
def test_a_planted_bug_is_caught_by_its_checker(plant, promise, suits, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(BrokenPromise, match=promise):
        first = FIRST_SEEDS.get(plant, 0)
        for trial in map(Trial, [*range(first, 2000), *range(first)]):
            trial.features = {"^spooled: ": ["spool"], "^MQTT's": ["mqtt"]}.get(promise, trial.features)
            if suits(trial.plan) and NEEDED_SCENARIOS.get(plant, set()) <= set(trial.scenarios):
                trial.run()
