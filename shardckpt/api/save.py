"""save and save_async."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, TypedDict

from typing_extensions import Unpack

from shardckpt.api.session import Session, current_session
from shardckpt.api.teams import team_for
from shardckpt.format import limits
from shardckpt.host import machine
from shardckpt.host.workers import ProgressCallback, paused_collection
from shardckpt.run.numbers import check_whole_number, step_number
from shardckpt.run.retention import KeepBest, Retention
from shardckpt.run.trainer_output import OutputDir
from shardckpt.saving.background.start import SnapshotOptions, start
from shardckpt.saving.commit.messages import Order
from shardckpt.saving.commit.transaction import SaveResult, Transaction
from shardckpt.saving.draft import Draft
from shardckpt.saving.model_parts import capture_of
from shardckpt.saving.options import WriteOptions, checked_metrics
from shardckpt.saving.places import Places
from shardckpt.saving.planning import Planning
from shardckpt.shards.writing.binding import Binder
from shardckpt.shards.writing.live import LiveShard
from shardckpt.state import base_model
from shardckpt.state.target import Target
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.text import log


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
    progress: ProgressCallback | None
    group: Any
    alone: bool
    timeout: float | timedelta | None


def save(target: Any, dir: PathLike, *, step: int | None = None, **options: Unpack[SaveOptions]) -> SaveResult:
    """Commits a new checkpoint of `target` in the run folder `dir`, and returns once it is durable."""
    session = current_session()
    with session.one_at_a_time, paused_collection(), ExitStack() as stack:
        ready = _prepare(session, stack, target, dir, step, options, begin_at_once=True)
        result = ready.transaction.run(ready.draft, ready.order)
    log.info("Saved %s.", result.path)
    return result


def save_async(
    target: Any,
    dir: PathLike,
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
    check_whole_number("memory_budget", memory_budget, limits.STEPS)
    check_whole_number("device_budget", device_budget, limits.STEPS)
    session = current_session()
    budget = machine.snapshot_budget() if memory_budget is None else memory_budget
    with session.one_at_a_time, paused_collection(), ExitStack() as stack:
        ready = _prepare(session, stack, target, dir, step, options, begin_at_once=False)
        overlap = overlap and not ready.changes_weights_early
        snapshot = SnapshotOptions(budget, device_budget or 0, overlap, ready.is_capturable)
        downloads = ready.binder.downloads.values()
        future = start(session.one_at_a_time, stack, ready.transaction, ready.draft, downloads, snapshot)
        del ready  # or the collector, once it is back on, would walk all of it while training waits
    return future


class _Ready(NamedTuple):
    transaction: Transaction
    draft: Draft[LiveShard]
    order: Order | None
    binder: Binder
    is_capturable: bool
    changes_weights_early: bool


def _prepare(
    session: Session,
    stack: ExitStack,
    given: Any,
    dir: PathLike,
    step: int | None,
    options: SaveOptions,
    begin_at_once: bool,
) -> _Ready:
    """Everything before the first byte is copied. A background save begins later, since that waits for the disk."""
    if unknown := options.keys() - SaveOptions.__annotations__.keys():
        raise TypeError(f"save() got an unexpected keyword argument {min(unknown)!r}")
    team = stack.enter_context(team_for("save", session.store_clients, options))
    stack.enter_context(explaining("save"))
    session.one_at_a_time.raise_unobserved_failure()
    write_options, target = checked_options(session, options, dir), Target(given)
    step, compress = step_number(target.step if step is None else step), bool(write_options.compress)
    team.call = f"save(step={step}, compress={compress})"
    capture = capture_of(target, team)
    base = base_model.frozen_base(capture) if options.get("trainable_only") else {}
    transaction = stack.enter_context(session.transaction(team, step, write_options))
    begin = transaction.coordinator.begin if begin_at_once else None
    binder = Binder(session.workspace, may_skip=write_options.reuse and not write_options.verify)
    stack.callback(binder.drain)
    draft, order = Planning(team, step, compress, binder).draft(capture, base, session.plans, begin)
    return _Ready(transaction, draft, order, binder, target.is_capturable, target.changes_weights_early)


def checked_options(session: Session, options: SaveOptions, dir: PathLike) -> WriteOptions:
    fallback, reuse_from = options.get("fallback"), options.get("reuse_from")
    retention = Retention.checked(options.get("keep"), options.get("keep_every"), options.get("keep_best"))
    output = dir if isinstance(dir, OutputDir) else None
    if output:
        retention = replace(retention, favourite=output.best, former_favourite=output.former_best)
    places = Places(
        dir=locate(dir),
        fallback=None if fallback is None else locate(fallback),
        reuse_from=None if reuse_from is None else locate(reuse_from),
        output=output,
    )
    return WriteOptions(
        places,
        reuse=options.get("reuse", True),
        retention=retention,
        metrics=checked_metrics(options.get("metrics")),
        pin=options.get("pin", False),
        compress=options.get("compress", False),
        verify=options.get("verify", False),
        check_space=options.get("check_space", True),
        wait_for_space=options.get("wait_for_space", 0),
        progress=session.one_at_a_time.as_callback(options.get("progress")),
    )
