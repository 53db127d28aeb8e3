"""The one way into a save, which `save`, `save_async` and the integrations share."""

from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from shardckpt.api.session import Session
from shardckpt.ranks.team import Team
from shardckpt.saving.background.start import SnapshotOptions, start
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.plan.cache import PlanCache
from shardckpt.saving.plan.planning import Planning
from shardckpt.saving.rank_state import RankState
from shardckpt.shards.writing.binding import Binder


class Policy(NamedTuple):
    """All that a caller decides about a save, once it has been checked."""

    step: int | None
    options: WriteOptions
    snapshot: SnapshotOptions | None = None  # for a save in the background
    is_repeated: bool = True  # False where the team lasts for one call, so that its plan is of no further use
    began: float | None = None  # when the caller made its call, by time.monotonic


def run_save(session: Session, stack: ExitStack, team: Team, policy: Policy, state: RankState) -> Future[SaveResult]:
    """Every rank of the team calls it. Without a snapshot, the checkpoint is durable when it returns.

    `stack` has the team in it. A save in the background takes it over, and closes it when it ends.
    """
    step, options, snapshot, is_repeated, began = policy
    transaction = stack.enter_context(session.transaction(team, step, replace(options, is_partial=bool(state.partial))))
    transaction.began = began or transaction.began
    binder = Binder(session.workspace, may_skip=options.reuse and not options.verify)
    stack.callback(binder.drain)
    # A background save begins later, since that waits for the disk. Machines have yet to find each other.
    begin = None if snapshot or options.places.dir.is_spread else transaction.coordinator.begin
    plans = session.plans if is_repeated else PlanCache()
    draft, order = Planning(team, state, step, bool(options.compress), binder).draft(plans, begin)
    if snapshot:
        return start(session.one_at_a_time, stack, transaction, draft, binder.downloads.values(), snapshot)
    done: Future[SaveResult] = Future()
    done.set_result(transaction.run(draft, order))
    transaction.log_saved(done.result())
    return done
