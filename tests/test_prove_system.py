"""The checks of `tools.prove_system` have to be able to fail."""

from dataclasses import replace

import pytest

from tools.prove_system.accounting import Accounting
from tools.prove_system.faults import Fault
from tools.prove_system.journal import PATTERN, RUN, Event, Journal, payload_for, read_journal
from tools.prove_system.memory import has_levelled_off
from tools.prove_system.plan import Broker, Client, System

TOPIC = "data/p/0"
PUBLISHER = Client("p", "trio", "b", rate=1)
SUBSCRIBER = Client("s", "trio", "b", subscribe={})
TOLERANT = replace(SUBSCRIBER, may_have_gaps=True)
KILL = Fault("kill", "b", 101, 103)


def got(*numbers, run=1):
    return [Event("received", 110, run, TOPIC, RUN + number) for number in numbers]


def gap(count=None, topic=PATTERN, time=105):
    return [Event("gap", time, 1, topic, count, "broker restarted")]


def account_of(events, subscriber=SUBSCRIBER, faults=(), fourth="published"):
    """Four messages are published, at the times 101 to 104."""
    published = [
        Event(kind, 100 + number, 1, TOPIC, RUN + number)
        for number in (1, 2, 3, 4)
        for kind in dict.fromkeys(["publishing", fourth if number == 4 else "published"])
    ]
    system = System("test", "flood", (Broker("b"),), (), (PUBLISHER, subscriber), ())
    journals = {"p": published, "s": [Event("subscribed", 100, 1), *events]}
    (account,) = Accounting(system, journals, faults).accounts.values()
    return account


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        (got(1, 2, 4), "never got"),
        (got(1, 2, 3), "never got"),
        (got(1, 2, 2, 3, 4), "twice"),
        (got(1, 3, 2, 4), "after"),
        (got(1, 2, 3, 4, 5), "nobody published"),
        (got(1, 2, 3, 4) + gap(), "no fault excuses"),
    ],
)
def test_a_broken_promise_is_a_complaint(events, complaint):
    (said,) = account_of(events, faults=[KILL]).complaints
    assert complaint in said


def test_repeats_are_allowed_only_in_a_group_at_qos_1_and_after_a_restart():
    worker = replace(SUBSCRIBER, subscribe={"group": "g"})
    assert not account_of(got(2, 1, 2, 4, 3), worker).complaints
    assert account_of(got(2, 1, 2, 4), worker).complaints
    assert not account_of(got(1, 2, 1, 3, 4), replace(SUBSCRIBER, qos=1)).complaints
    assert not account_of(got(1, 2) + got(2, 3, 4, run=2)).complaints
    assert account_of(got(1, 2) + got(2, 2, 3, 4, run=2)).complaints


@pytest.mark.parametrize(
    ("gaps", "faults", "lost"),
    [
        (gap(), [KILL], 0),
        (gap(2, TOPIC), [KILL], 0),
        (gap(1, TOPIC), [KILL], 1),
        (gap(topic="data/other/0"), [KILL], 2),
        (gap(time=102.5), [KILL], 1),
        (gap(), [], 2),
        (gap(), [replace(KILL, kind="stop")], 2),
        (gap(time=1000), [KILL], 2),
        (gap(time=1000), [Fault("kill", "b", 990, 995)], 2),
    ],
)
def test_a_gap_covers_only_what_its_topic_count_time_and_cause_allow(gaps, faults, lost):
    account = account_of(got(1, 4) + gaps, TOLERANT, faults)
    assert (account.counts["lost"], account.counts["in a gap"]) == (lost, 2 - lost)
    assert bool(account.complaints) == bool(lost)


@pytest.mark.parametrize(
    ("target", "time", "is_excused"), [("b", 212, True), ("b", 214, False), ("s", 212, False)]
)
def test_a_gap_may_come_later_by_the_time_for_which_a_broker_was_stopped(target, time, is_excused):
    account = account_of(got(1, 4) + gap(time=time), TOLERANT, [KILL, Fault("stop", target, 150, 160)])
    assert bool(account.complaints) != is_excused


@pytest.mark.parametrize(("state", "outcome"), [("failed", "failed"), ("publishing", "in doubt")])
def test_a_message_that_its_publisher_could_not_publish_is_not_lost(state, outcome):
    account = account_of(got(1, 2, 3), fourth=state)
    assert account.counts == {"received": 3, outcome: 1} and not account.complaints


def test_a_visitor_is_owed_messages_up_to_the_last_that_it_took():
    visitor = replace(SUBSCRIBER, is_visitor=True)
    assert account_of(got(1, 3), visitor).counts == {"received": 2, "lost": 1}
    assert account_of([], visitor).complaints == ["received nothing"]


def test_a_journal_notes_a_changed_payload_and_counts_its_runs(tmp_path):
    for payload in (payload_for(TOPIC, 7), payload_for(TOPIC, 7)[:-1]):
        Journal(tmp_path / "journal").note_message(TOPIC, payload)
    events = read_journal(tmp_path / "journal")
    assert [(event.kind, event.run) for event in events] == [("received", 1), ("damaged", 2)]


def test_memory_may_fill_early_and_peak_but_not_keep_rising():
    assert has_levelled_off([30 + min(sample, 300) / 20 for sample in range(720)])
    assert has_levelled_off([30 + 20 * (sample > 700) for sample in range(720)])
    assert not has_levelled_off([30 + sample / 360 for sample in range(720)])
    assert not has_levelled_off([30 + (sample > 600) for sample in range(720)])
