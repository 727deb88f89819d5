"""Single-decree Paxos: the members of one view agree on the next, so no two views have one epoch.

A proposer asks a quorum to promise its round (PREPARE). It then asks them to accept the latest view that any
of them has accepted, or else its own (ACCEPT). A vote must be on disk before anybody learns of it.
"""

from collections.abc import Callable, Collection
from typing import Protocol

from pubsub_udp.wire.ring import Ballot, BallotStep


class Voters(Protocol):
    def send_ballot(self, broker: int, ballot: Ballot) -> None: ...

    def save(self, then: Callable[[float], None]) -> None: ...

    def is_quorum(self, brokers: Collection[int]) -> bool: ...

    def on_decided(self, view: bytes, now: float) -> None: ...


class Paxos:
    def __init__(self, own: int, acceptors: Collection[int], vote: Ballot, voters: Voters) -> None:
        self.vote = vote  # what this broker has promised and accepted
        self._own = own
        self._acceptors = acceptors
        self._voters = voters
        self._highest_round = vote.round
        self._asked: Ballot | None = None
        self._answers: dict[int, Ballot] = {}
        self._proposal = b""

    def propose(self, view: bytes, now: float) -> None:
        self._proposal = view
        self._highest_round += 1
        self._ask(Ballot(self.vote.epoch, BallotStep.PREPARE, self._highest_round, self._own), now)

    def receive(self, sender: int, ballot: Ballot, now: float) -> None:
        if (
            ballot.epoch != self.vote.epoch
            or sender not in self._acceptors
            or self._own not in self._acceptors
        ):
            return
        self._highest_round = max(self._highest_round, ballot.round)
        if ballot.step in (BallotStep.PREPARE, BallotStep.ACCEPT):
            answer = self._cast_vote(ballot)
            self._voters.save(lambda _: self._voters.send_ballot(sender, answer))
        elif (asked := self._asked) and ballot[1:4] == (asked.step + 1, asked.round, asked.proposer):
            self._count(asked, sender, ballot, now)

    def _ask(self, ballot: Ballot, now: float) -> None:
        def send(now: float) -> None:
            for broker in self._acceptors:
                if broker != self._own:
                    self._voters.send_ballot(broker, ballot)
            self.receive(self._own, own_answer, now)

        self._asked, self._answers = ballot, {}
        own_answer = self._cast_vote(ballot)
        self._voters.save(send)

    def _cast_vote(self, ballot: Ballot) -> Ballot:
        vote = self.vote
        if (ballot.round, ballot.proposer) < (vote.round, vote.proposer):
            return Ballot(vote.epoch, BallotStep.REJECT, vote.round, vote.proposer)
        vote = self.vote = vote._replace(round=ballot.round, proposer=ballot.proposer)
        if ballot.step == BallotStep.PREPARE:
            return vote._replace(step=BallotStep.PROMISE)
        self.vote = vote._replace(
            accepted_round=ballot.round, accepted_from=ballot.proposer, view=ballot.view
        )
        return Ballot(vote.epoch, BallotStep.ACCEPTED, ballot.round, ballot.proposer)

    def _count(self, asked: Ballot, sender: int, answer: Ballot, now: float) -> None:
        self._answers[sender] = answer
        if not self._voters.is_quorum(self._answers):
            return
        self._asked = None
        if asked.step == BallotStep.ACCEPT:
            self._voters.on_decided(asked.view, now)
        else:
            latest = max(self._answers.values(), key=lambda each: (each.accepted_round, each.accepted_from))
            self._ask(asked._replace(step=BallotStep.ACCEPT, view=latest.view or self._proposal), now)
