"""Two ranks whose calls follow each other at once, interrupted at each of their operations on the store."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support.interleaving import each_interleaving

from shardckpt.errors import ShardckptError
from shardckpt.ranks.store_team import StoreTeam

RANKS, ROUNDS, TIMEOUT = [0, 1], 2, 60


class SharedStore:
    """With a clock that moves only when a rank waits."""

    def __init__(self, monkeypatch, turns):
        self.now, self.real, self._turns = 0, dist.HashStore(), turns
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._pause)
        monkeypatch.setattr("shardckpt.ranks.store_team.time", clock)
        monkeypatch.setattr("shardckpt.ranks.store_team.pause", self._pause)

    def run(self, calls):
        """What `calls(store, rank)` returned on each rank."""
        return self._turns.run(self, *(partial(calls, self, rank) for rank in RANKS))

    def _pause(self, _):
        self.now += 1
        self._turns.give_way()

    def heal(self):
        del self.before

    def __getattr__(self, name):
        def operation(key, *arguments):
            self.before(name, key)
            assert name != "get" or self.real.check([key]), f"get would block on {key}"
            return getattr(self.real, name)(key, *arguments)

        return operation


def one_call(store, rank, call, fails_after=None):
    """The answers that the rank heard, or its error."""
    answers = []
    try:
        with StoreTeam(store, RANKS, rank, "load", TIMEOUT) as team:
            for number in range(ROUNDS)[:fails_after]:
                answers.append(team.exchange((call, number, rank), tuple))
            if len(answers) == ROUNDS:
                team.end_exchanges()
            if fails_after is not None:
                raise ShardckptError("no luck")
    except ShardckptError as error:
        return str(error)
    return answers


def answers_of(call):
    return [tuple((call, number, rank) for rank in RANKS) for number in range(ROUNDS)]


@pytest.mark.slow
def test_no_rank_joins_the_call_before(monkeypatch):
    def calls(store, rank):
        return [one_call(store, rank, call) for call in (0, 1)]

    def trial(turns):
        store = SharedStore(monkeypatch, turns)
        assert store.run(calls) == [[answers_of(0), answers_of(1)]] * 2
        assert store.real.num_keys() == 2  # the withdrawn offer, and no report to a meeting that was over

    assert each_interleaving(trial, switches=2) > 2000


@pytest.mark.slow
def test_no_rank_reports_its_failure_to_the_call_before(monkeypatch):
    def calls(store, rank):
        return [one_call(store, rank, 0), one_call(store, rank, 1, fails_after=0 if rank else None)]

    def trial(turns):
        store = SharedStore(monkeypatch, turns)
        outcomes = store.run(calls)
        assert outcomes == [[answers_of(0), "Rank 1 failed: no luck"], [answers_of(0), "no luck"]]

    assert each_interleaving(trial, switches=2) > 1000


@pytest.mark.parametrize("culprit", RANKS)
@pytest.mark.parametrize("fails_after", range(ROUNDS + 1))
def test_a_failure_holds_up_no_rank_and_leaves_the_next_call_alone(monkeypatch, culprit, fails_after):
    heard = answers_of(0) if fails_after == ROUNDS else f"Rank {culprit} failed: no luck"

    def calls(store, rank):
        return [one_call(store, rank, 0, fails_after if rank == culprit else None), one_call(store, rank, 1)]

    def trial(turns):
        store = SharedStore(monkeypatch, turns)
        outcomes = store.run(calls)
        assert outcomes == [["no luck" if rank == culprit else heard, answers_of(1)] for rank in RANKS]
        assert store.now < TIMEOUT

    assert each_interleaving(trial, switches=1) > 20
