"""DCP's StorageWriter."""

import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from typing_extensions import Unpack

from shardckpt.api.save import SaveOptions, checked_options
from shardckpt.api.saving import Policy, run_save
from shardckpt.api.session import current_session
from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.host.interpreter import unhindered
from shardckpt.integrations.dcp.items import paths_in, state_of
from shardckpt.integrations.dcp.members import team_of, with_members
from shardckpt.ranks.job import is_distributed
from shardckpt.run.beside import Digests
from shardckpt.run.numbers import step_number
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike
from shardckpt.storage.node_local import NodeLocal
from shardckpt.text import log


class Writer(StorageWriter):
    """Commits what DCP saves as a new checkpoint in the run folder `dir`. The options are those of `shardckpt.save`.

    After the save, `result` says what was written.
    """

    values_are_replicas = False
    files_beside: tuple[str, ...] = ()  # what a framework has written into `dir` by the time of the commit

    def __init__(self, dir: PathLike | NodeLocal, *, step: int | None = None, **options: Unpack[SaveOptions]) -> None:
        if unknown := options.keys() - SaveOptions.__annotations__.keys():
            raise TypeError(f"Writer() got an unexpected keyword argument {min(unknown)!r}")
        # Checked now, and not only on a background thread. Only what was given is kept, since DCP may pickle this.
        checked_options(current_session(), options, dir)
        if options.get("trainable_only"):
            raise UsageError(
                "DCP does not say which tensors are frozen, so trainable_only= cannot work. "
                "Leave them out with StateDictOptions(ignore_frozen_params=True)."
            )
        self.dir, self.step, self._options = dir, step_number(step), options
        self.result: SaveResult | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.dir = checkpoint_id or self.dir

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.result = None
        if not kwargs.get("use_collectives", True) and is_distributed() and dist.get_world_size() > 1:
            raise UnsupportedError("The ranks commit one checkpoint together, so use_collectives=False cannot work.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._own_plan = plan
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        for plan in plans:
            _refuse_data_of_its_own(plan.planner_data)
        return with_members(plans)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Runs the whole transaction, since a full disk takes more rounds than DCP has."""
        session, compress = current_session(), bool(self._options.get("compress"))
        with ExitStack() as stack:
            stack.push(_log_a_background_failure)
            team = stack.enter_context(team_of(plan, f"dcp.save(step={self.step}, compress={compress})", self._options))
            stack.enter_context(explaining("save"))
            if not team.rank:
                # It alone puts saves in order. Ranks that each took a lock on DCP's thread could differ, and deadlock.
                stack.enter_context(session.one_at_a_time)
            options = checked_options(session, self._options, self.dir)
            options = replace(options, before_commit=lambda folder: Digests().of(folder.parent, self.files_beside))
            policy = Policy(self.step, options, is_repeated=False)
            with unhindered():
                state = state_of(plan, vars(self).pop("_own_plan", plan), planner, team, session.frameworks)
                state = state._replace(values_are_replicas=self.values_are_replicas)
                self.result = run_save(session, stack, team, policy, state).result()
        done: Future[list[WriteResult]] = Future()
        done.set_result([])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        _refuse_data_of_its_own(metadata.planner_data)  # the first sight of what it adds to the global plan


def _log_a_background_failure(kind: object, error: BaseException | None, traceback: object) -> None:
    """The future is DCP's, so there is no telling whether anybody will look at it."""
    if error and threading.current_thread() is not threading.main_thread():
        log.error("A background save has failed: %s", error)


def _refuse_data_of_its_own(planner_data: Any) -> None:
    if planner_data and paths_in(planner_data) != planner_data:
        raise UnsupportedError("What a planner adds to planner_data cannot be saved. Put it in the state dict.")


class FrameworkWriter(Writer):
    """For a framework whose own checkpoint keeps one rank's plain values, so that those suit any world size."""

    values_are_replicas = True
