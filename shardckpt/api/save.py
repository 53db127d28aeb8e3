"""save and save_async."""

from concurrent.futures import Future
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypedDict

from typing_extensions import Unpack

from shardckpt.api.teams import team_for
from shardckpt.format import limits
from shardckpt.format.manifest import TRAINABLE_ONLY
from shardckpt.ranks.team import Team
from shardckpt.run.numbers import check_whole_number, step_number
from shardckpt.run.retention import Retention
from shardckpt.saving import agreement, background
from shardckpt.saving.draft import RankState, TreeDraft
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.transaction import SaveResult, write_checkpoint
from shardckpt.state import base_model, generators
from shardckpt.state.capture import Capture
from shardckpt.state.target import Target
from shardckpt.storage.location import PathLike, locate
from shardckpt.stream.workers import ProgressCallback, paused_collection
from shardckpt.text import log


class SaveOptions(TypedDict, total=False):
    """docs/api.md describes each."""

    keep: int | None
    keep_every: int | None
    pin: bool | str
    trainable_only: bool
    compress: bool
    verify: bool
    reuse: bool
    reuse_from: PathLike | None
    wait_for_space: float
    fallback: PathLike | None
    progress: ProgressCallback | None
    group: Any
    alone: bool
    timeout: float | timedelta | None


def save(target: Any, dir: PathLike, *, step: int | None = None, **options: Unpack[SaveOptions]) -> SaveResult:
    """Commits a new checkpoint of `target` in the run folder `dir`, and returns once it is durable."""
    with background.one_at_a_time, paused_collection(), ExitStack() as stack:
        result = write_checkpoint(*_prepare(stack, target, dir, step, options))
    log.info("Saved %s.", result.path)
    return result


def save_async(
    target: Any,
    dir: PathLike,
    *,
    step: int | None = None,
    overlap: bool = False,
    memory_budget: int | None = None,
    **options: Unpack[SaveOptions],
) -> Future[SaveResult]:
    """Like `save`, but returns once the state is copied to at most `memory_budget` bytes of host memory, or written.

    With `overlap=True` it returns sooner: parameters and optimizer state are copied during the next forward and
    backward pass, and the next optimizer step waits for that.
    """
    check_whole_number("memory_budget", memory_budget, limits.STEPS)
    with background.one_at_a_time, ExitStack() as stack:
        team, draft, write_options = _prepare(stack, target, dir, step, options)
        return background.start(stack, team, draft, write_options, overlap, memory_budget)


def _prepare(
    stack: ExitStack, given: Any, dir: PathLike, step: int | None, options: SaveOptions
) -> tuple[Team, TreeDraft, WriteOptions]:
    if unknown := options.keys() - SaveOptions.__annotations__.keys():
        raise TypeError(f"save() got an unexpected keyword argument {min(unknown)!r}")
    team = stack.enter_context(
        team_for("save", options.get("group"), options.get("alone", False), options.get("timeout"))
    )
    background.raise_unobserved_failure()
    fallback, reuse_from = options.get("fallback"), options.get("reuse_from")
    write_options = WriteOptions(
        dir=locate(dir),
        fallback=None if fallback is None else locate(fallback),
        reuse_from=None if reuse_from is None else locate(reuse_from),
        reuse=options.get("reuse", True),
        retention=Retention(options.get("keep"), options.get("keep_every")),
        pin=options.get("pin", False),
        compress=options.get("compress", False),
        verify=options.get("verify", False),
        wait_for_space=options.get("wait_for_space", 0),
        progress=options.get("progress"),
    )
    with paused_collection():
        target = Target(given)
        step = step_number(target.step if step is None else step)
        team.call = f"save(step={step}, compress={bool(write_options.compress)})"
        capture = Capture(target)
        base = base_model.frozen_base(capture) if options.get("trainable_only") else {}
        # Last, because a state_dict() call may draw random numbers.
        random_state = capture.walk(generators.capture_globals(), ())
        tree, own_values = agreement.settle(team, capture, base)
        state = RankState(tree, capture.roles, TRAINABLE_ONLY if base else None, own_values, random_state)
        return team, TreeDraft(team, state, step, write_options.compress), write_options
