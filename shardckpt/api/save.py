"""save and save_async."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypedDict

from typing_extensions import Unpack

import shardckpt.frameworks.built_in  # noqa: F401 (now, so that the first call has nothing left to import)
from shardckpt.api.saving import Policy, run_save
from shardckpt.api.session import Session, current_session
from shardckpt.api.teams import team_for
from shardckpt.arguments import checked
from shardckpt.host import machine
from shardckpt.host.interpreter import unhindered
from shardckpt.host.workers import ProgressCallback
from shardckpt.nodes.places import SpreadPlaces
from shardckpt.nodes.spread import TierDir, locate_run
from shardckpt.ranks.team import Team
from shardckpt.run.numbers import step_number
from shardckpt.run.retention import KeepBest, Retention
from shardckpt.run.trainer.output import OutputDir
from shardckpt.saving.background.start import SnapshotOptions
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.saving.options import WriteOptions, checked_metrics
from shardckpt.saving.places import Places
from shardckpt.saving.rank_state import state_of
from shardckpt.state.target import Target
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, StorageOptions, locate
from shardckpt.storage.node_local import NodeLocal


class SaveOptions(TypedDict, total=False):
    """docs/api.md describes each."""

    keep: int | None
    keep_every: int | None
    keep_best: KeepBest
    metrics: Mapping[str, Any] | None
    pin: bool | str
    trainable_only: bool
    compress: bool
    verify: bool
    reuse: bool
    reuse_from: PathLike | None
    check_space: bool
    wait_for_space: float
    fallback: PathLike | None
    storage_options: StorageOptions
    progress: ProgressCallback | None
    group: Any
    alone: bool
    timeout: float | timedelta | None


def save(
    target: Any, dir: PathLike | NodeLocal, *, step: int | None = None, **options: Unpack[SaveOptions]
) -> SaveResult:
    """Commits a new checkpoint of `target` in the run folder `dir`, and returns once it is durable."""
    return _save(target, dir, step, options, None).result()


def save_async(
    target: Any,
    dir: PathLike | NodeLocal,
    *,
    step: int | None = None,
    overlap: bool = False,
    memory_budget: int | None = None,
    device_budget: int = 0,
    **options: Unpack[SaveOptions],
) -> Future[SaveResult]:
    """Like `save`, but returns once the state is copied to at most `memory_budget` bytes of host memory, or written.

    With `overlap=True` it returns sooner: parameters and optimizer state are copied during the next forward and
    backward pass, and the next optimizer step waits for that. Up to `device_budget` bytes of the copy go to spare GPU
    memory, which is much quicker.
    """
    sizes = checked({"memory_budget": memory_budget, "device_budget": device_budget, "overlap": overlap})
    memory_budget, device_budget = sizes["memory_budget"], sizes["device_budget"]
    budget = machine.memory_budget() if memory_budget is None else memory_budget
    return _save(target, dir, step, options, SnapshotOptions(budget, device_budget or 0, overlap, may_replay=False))


def _save(
    given: Any, dir: PathLike | NodeLocal, step: int | None, options: SaveOptions, snapshot: SnapshotOptions | None
) -> Future[SaveResult]:
    if unknown := options.keys() - SaveOptions.__annotations__.keys():
        raise TypeError(f"save() got an unexpected keyword argument {min(unknown)!r}")
    session, began = current_session(), time.monotonic()
    with session.one_at_a_time, unhindered(), ExitStack() as stack:
        team = stack.enter_context(team_for("save", session.store_clients, options))
        stack.enter_context(explaining("save"))
        session.one_at_a_time.raise_unobserved_failure()
        policy = Policy(step, checked_options(session, options, dir), snapshot, began=began)
        # In a call of its own, so that what it makes is freed before the collector is back on and would walk it.
        return _save_target(session, stack, team, given, policy, options)


def _save_target(
    session: Session, stack: ExitStack, team: Team, given: Any, policy: Policy, options: SaveOptions
) -> Future[SaveResult]:
    target = Target(given, session.frameworks)
    step = step_number(target.step if policy.step is None else policy.step)
    if snapshot := policy.snapshot:
        overlap = snapshot.overlap and not target.changes_weights_early
        snapshot = snapshot._replace(overlap=overlap, may_replay=target.is_capturable)
    trainable_only = bool(options.get("trainable_only"))
    team.call = f"save(step={step}, compress={bool(policy.options.compress)}, {trainable_only=})"
    state = state_of(target, team, trainable_only, session.workspace)
    return run_save(session, stack, team, policy._replace(step=step, snapshot=snapshot), state)


def checked_options(session: Session, options: SaveOptions, dir: PathLike | NodeLocal) -> WriteOptions:
    options = arguments = checked({**options, "dir": dir})
    dir = arguments["dir"]
    fallback, reuse_from = options.get("fallback"), options.get("reuse_from")
    retention = Retention.of(options.get("keep"), options.get("keep_every"), options.get("keep_best"))
    output = dir if isinstance(dir, OutputDir) else None
    tier = dir.tier if isinstance(dir, TierDir) else None
    if isinstance(dir, TierDir):
        retention = replace(retention, needed=dir.needed)
    if output:
        retention = replace(retention, favourite=output.best, former_favourite=output.former_best)
    places = (SpreadPlaces if isinstance(dir, NodeLocal) else Places)(
        dir=locate_run(dir),
        fallback=None if fallback is None else locate(fallback),
        reuse_from=None if reuse_from is None else locate(reuse_from),
        output=output,
    )
    chosen = WriteOptions(
        places,
        reuse=options.get("reuse", True),
        retention=retention,
        metrics=checked_metrics(options.get("metrics")),
        pin=options.get("pin", False),
        compress=options.get("compress", False),
        verify=options.get("verify", False),
        check_space=options.get("check_space", True),
        wait_for_space=options.get("wait_for_space", 0),
        tier=tier,
        progress=session.one_at_a_time.as_callback(options.get("progress")),
    )
    return replace(chosen, before_commit=output.before_commit) if output else chosen
