"""The path of a load, which every rank follows: plan, read, restore. All finish each before any begins the next."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from shardckpt.checkpoint.opened import IncompleteFileError, OpenCheckpoint
from shardckpt.errors import DamagedError, MismatchError, ShardckptError
from shardckpt.format import names, values
from shardckpt.format.manifest import Manifest
from shardckpt.host.tensors import tell_autograd
from shardckpt.host.workspace import Workspace
from shardckpt.loading.leader import TOUCHED, Leader
from shardckpt.loading.messages import Damaged, Loaded, Prepare, Prepared, Read, Restore, Unlike
from shardckpt.loading.options import ReadOptions
from shardckpt.loading.plan import LoadPlan
from shardckpt.loading.targets import plan_load
from shardckpt.ranks.team import Team
from shardckpt.run.search import warn_of_fallback
from shardckpt.shards.joint import Joint, fill_by_group
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.state import generators
from shardckpt.state.leaves import untagged
from shardckpt.state.target import Target
from shardckpt.text import log, shown, some_of

T = TypeVar("T")


@dataclass(frozen=True)
class LoadResult:
    """`skipped` says what was not loaded and why; `damaged`, why newer checkpoints were passed over."""

    path: Path | str
    step: int | None
    skipped: tuple[str, ...]
    damaged: tuple[str, ...]


class Loader:
    def __init__(self, team: Team, target: Target, options: ReadOptions, workspace: Workspace) -> None:
        self._team, self._target, self._options, self._workspace = team, target, options, workspace
        self._overwritten: set[values.Path] = set()
        self.has_set_copies_apart = False

    def run(self) -> LoadResult | None:
        """None where a resume finds that nothing was ever committed."""
        team, leader = self._team, Leader(self._options, self._team.patience)
        try:
            if not (order := follow(team, leader, self._prepare, self._read)):
                return None
            self._plan.warnings += order.remarks
            self.has_set_copies_apart = self._plan.own_copies.are_given_back
            self._restore()
            loaded = team.exchange(self._plan.report(), leader.conclude)
            team.end_exchanges()
            with self._restoring():
                self._plan.collectives.run(loaded.collectives)
            return self._result(loaded, order.damage)
        finally:
            self._discard_plan()

    def _discard_plan(self) -> None:
        vars(self).pop("_scatter", None)
        if plan := vars(self).pop("_plan", None):
            plan.discard()

    def _prepare(self, order: Prepare) -> Prepared:
        options, team = self._options, self._team
        self._discard_plan()  # that of a damaged checkpoint, whose new tensors would be held beside this one's
        checkpoint = opened(order, options, self._workspace)
        self._plan = plan = LoadPlan(self._target, checkpoint, team.rank, team.size, options)
        plan_load(plan)
        self._generators = None
        if options.resuming and plan.saved_rank is not None:
            self._generators = checkpoint.generators(plan.saved_rank)
        if stale := self._overwritten - plan.overwritten:
            plan.problems.append(
                f"{some_of(map(shown, stale), 3)}: read from a damaged checkpoint, and not in this one"
            )
        if not plan.problems:
            self._scatter = Scatter(checkpoint, [r for r in plan.requests if type(r.tensor) is not Joint])
            checkpoint.require(shard.name for shard in self._scatter.wanted)
        return plan.report()

    def _read(self) -> None:
        self._overwritten |= self._plan.overwritten
        with torch.no_grad():
            for part in self._plan.to_clear:
                part.zero_()
        self._scatter.run(self._options.progress)
        fill_by_group(r for r in self._plan.requests if type(r.tensor) is Joint)

    def _restore(self) -> None:
        plan = self._plan
        with self._restoring():
            tell_autograd(plan.requests)
            for step in plan.steps:
                step()
            if self._generators is not None:
                generators.restore_globals(untagged(self._generators))
        if self._options.resuming and self._generators is None:
            why = "the number of ranks has changed" if plan.saved_rank is None else "none were saved"
            plan.skipped.append(f"random generators: left as they are, because {why}")

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        folder = self._plan.checkpoint.folder
        try:
            with torch.no_grad():
                yield
        except ShardckptError:
            raise
        except Exception as error:
            raise MismatchError(
                f"An object refused its state from {folder}: {type(error).__name__}: {error} {TOUCHED}"
            ) from error

    def _result(self, loaded: Loaded, damage: Sequence[str]) -> LoadResult:
        checkpoint, skipped = self._plan.checkpoint, tuple(dict.fromkeys((*self._plan.skipped, *loaded.skipped)))
        warn_of_fallback(checkpoint.folder, damage)
        self._plan.reviver.warn_of_inert_objects()
        for warning in self._plan.warnings:
            log.warning("%s", warning)
        if loaded.unused_skips:
            log.warning("skip= names %s, which is not in the target or the checkpoint.", some_of(loaded.unused_skips))
        if skipped and self._options.resuming:  # which returns only the step
            log.warning("Not restored from %s: %s.", checkpoint.folder, some_of(skipped))
        log.info("Loaded %s.", checkpoint.folder)
        return LoadResult(checkpoint.folder.public, checkpoint.manifest.step, skipped, tuple(damage))


def follow(
    team: Team, leader: Leader, prepare: Callable[[Prepare], Prepared | Unlike], read: Callable[[], None]
) -> Restore | None:
    """Prepares and reads until all ranks have read one checkpoint without damage. None where there is none to read."""
    order: Prepare | Read | Restore | None = team.exchange(None, leader.choose)
    while isinstance(order, Prepare):  # again for each checkpoint that proves damaged
        order = team.exchange(_unless_damaged(partial(prepare, order)), leader.judge)
        if isinstance(order, Read):
            order = team.exchange(_unless_damaged(read), leader.confirm)
    return order if isinstance(order, Restore) else None


def opened(order: Prepare, options: ReadOptions, workspace: Workspace) -> OpenCheckpoint:
    place = options.fallback if order.in_fallback else options.dir
    assert place
    folder = place / order.name if order.name else place
    return OpenCheckpoint(folder, Manifest.parse(order.manifest, folder / names.MANIFEST), workspace)


def _unless_damaged(step: Callable[[], T]) -> T | Damaged:
    try:
        return step()
    except DamagedError as error:
        return Damaged(str(error), is_unproven=isinstance(error, IncompleteFileError))
