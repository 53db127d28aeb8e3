"""Everything that a process keeps from one call to the next."""

import multiprocessing
import os
import sys
import threading
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from shardckpt.host.exit_status import exit_with_failure
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.clients import StoreClients
from shardckpt.ranks.team import Team
from shardckpt.saving.background.pending import OneAtATime
from shardckpt.saving.commit.history import RunHistory
from shardckpt.saving.commit.transaction import Transaction
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.plan.cache import PlanCache
from shardckpt.storage.location import Location
from shardckpt.text import log

if TYPE_CHECKING:
    from shardckpt.state.framework import Frameworks


class Session:
    def __init__(self) -> None:
        self.one_at_a_time = OneAtATime()
        self.workspace = Workspace()
        self.store_clients = StoreClients()
        self.plans = PlanCache()
        self.runs = RunHistory(is_lasting=True)
        self.calls: Counter[object] = Counter()  # of each copy and conversion in a job
        self.has_an_unanswered_signal = False  # one that came too late for the last Checkpointer
        self.inherited_job: object = None  # the default process group, where that is a parent's

    @cached_property
    def frameworks(self) -> "Frameworks":
        from shardckpt.frameworks.built_in import built_in  # which imports torch, and a listing does without that

        return built_in()

    def transaction(self, team: Team, step: int | None, options: WriteOptions) -> Transaction:
        return Transaction(team, step, options, self.workspace, self.runs)

    def transaction_aside(self, step: int | None, options: WriteOptions) -> Transaction:
        """For a copy or a conversion, which may run beside a save and so shares no history with it."""
        return Transaction(Team(), step, options, self.workspace, RunHistory())


_session = Session()
# Never dropped: a FileStore that is dropped in a forked child deletes the file of its parent's job.
_inherited: list[StoreClients] = []


def current_session() -> Session:
    return _session


def session_after_saves_to(*locations: Location | None) -> Session:
    """For calls that read or change a run: they should see what a background save is about to commit there."""
    _session.one_at_a_time.wait_for(*locations)
    _session.runs.wait_for_tidying()
    return _session


def reset_session() -> None:
    """Starts afresh, as a forked child must: it has neither its parent's threads nor its buffers' contents."""
    global _session
    _inherited.append(_session.store_clients)
    _session = Session()


def wait() -> None:
    """Waits for the pending background save, and raises its error unless that was already taken from its future."""
    with _session.one_at_a_time:
        _session.runs.wait_for_tidying()
        _session.one_at_a_time.raise_unobserved_failure()


def release_buffers() -> None:
    """Frees the host and GPU memory that is kept between saves. Waits for a pending save first."""
    with _session.one_at_a_time:
        _session.workspace.release_memory()
        _session.plans.forget_plans()


def _end_threads() -> None:
    _session.one_at_a_time.finish()
    _session.runs.wait_for_tidying()
    if multiprocessing.parent_process():  # which may end without atexit
        fail_if_a_save_has(at_once=True)


def fail_if_a_save_has(at_once: bool = False) -> None:
    if error := _session.one_at_a_time.unobserved_failure():
        log.error("The last save failed unseen, so this process ends with status 1: %s", error)
        exit_with_failure(at_once)


def _begin_as_a_child() -> None:
    reset_session()
    if group := getattr(sys.modules.get("torch.distributed"), "group", None):
        _session.inherited_job = group.WORLD


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_as_a_child)
# Runs before the thread pools that an object store needs are shut down; atexit would be too late.
with suppress(RuntimeError):  # the first import may itself come during the exit
    threading._register_atexit(_end_threads)  # type: ignore[attr-defined]
