"""The path of a load, which every rank follows: plan, check, fill, restore. All finish each before the next."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.checkpoint.view import Reader
from shardckpt.errors import MismatchError, ShardckptError
from shardckpt.format import values
from shardckpt.host.tensors import Request, tell_autograd
from shardckpt.host.workspace import Workspace
from shardckpt.loading.fill.target import plan_load
from shardckpt.loading.following import follow, viewed
from shardckpt.loading.leader import Leader
from shardckpt.loading.messages import (
    Check,
    Loaded,
    PassOn,
    Prepare,
    Prepared,
    Read,
    ReadTheRest,
    Share,
)
from shardckpt.loading.mismatches import TOUCHED, UNTOUCHED
from shardckpt.loading.options import ReadOptions
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.undo import Risk, Undo
from shardckpt.loading.sharing.needs import by_kind, needs_of
from shardckpt.loading.sharing.relay import Relay
from shardckpt.ranks.team import Team
from shardckpt.run.divergence import has_diverged
from shardckpt.run.search import warn_of_fallback
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.state import generators
from shardckpt.state.target import Target
from shardckpt.state.values.leaves import untagged
from shardckpt.text import log, shown, some_of


@dataclass(frozen=True)
class LoadResult:
    """`skipped` says what was not loaded and why; `damaged`, why newer checkpoints were passed over."""

    path: Path | str
    step: int | None
    skipped: tuple[str, ...]
    damaged: tuple[str, ...]
    seconds: float = field(default=0.0, compare=False)


class Loader:
    def __init__(self, team: Team, target: Target, options: ReadOptions, workspace: Workspace) -> None:
        self._team, self._target, self._options, self._workspace = team, target, options, workspace
        self.turned: Collection[str] = ()  # in the checkpoint that it has loaded
        self._began = time.monotonic()
        self._overwritten: set[values.Path] = set()
        self._undos: list[Callable[[], object] | None] = []  # one for each time that the target was filled

    def run(self) -> LoadResult | None:
        """None where a resume finds that nothing was ever committed."""
        team = self._team
        diverged = partial(has_diverged, use_of=self._target.use_of) if self._options.resuming else None
        leader = Leader(self._options, team, diverged)
        try:
            if not (order := follow(team, leader, self)):
                return None
            self._plan.findings.warnings += (*self._plan.view.remarks, *order.remarks)
            self.turned = self._plan.view.checkpoint.manifest.turned
            self._restore()
            loaded = team.exchange(self._plan.report(), leader.conclude)
            team.end_exchanges()
            with self._restoring():
                for engine in self._target.engines:  # a collective too, so only now that no rank has refused
                    engine.refresh()
                self._plan.collectives.run(loaded.collectives)
            return self._result(loaded, order.damage)
        except BaseException as error:
            if self._undo() and isinstance(error, ShardckptError):
                error.args = (str(error).replace(TOUCHED, UNTOUCHED),)
            raise
        finally:
            self._undos.clear()
            self._discard_plan()

    def _undo(self) -> bool:
        """Returns whether the target is as it was."""
        if not all(self._undos):
            return False
        for undo in filter(None, reversed(self._undos)):
            undo()
        return True

    def _discard_plan(self) -> None:
        vars(self).pop("_relay", None)
        if plan := vars(self).pop("_plan", None):
            plan.discard()

    def prepare(self, order: Prepare) -> Prepared:
        options, team = self._options, self._team
        self._discard_plan()  # that of a damaged checkpoint, whose new tensors would be held beside this one's
        view = viewed(order, options, Reader(team.rank, team.size), self._workspace, self._may_want)
        self._plan = plan = LoadPlan(self._target, view, options)
        plan_load(plan, is_one_of_several=team.size > 1)
        self._generators = _generators_for(team, view.checkpoint) if options.resuming else None
        if stale := self._overwritten - plan.tensors.overwritten:
            plan.findings.problems.append(
                f"{some_of(map(shown, stale), 3)}: read from a damaged checkpoint, and not in this one"
            )
        if plan.findings.problems or view.split_otherwise:
            return plan.report()
        if order.may_share:
            return replace(plan.report(), needs=needs_of(by_kind(plan.reads.requests)))
        return self._locate(plan.reads.requests)

    def _may_want(self, path: values.Path) -> bool:
        return bool(self._options.rename) or not path or path[0] in self._target.keys

    def share(self, order: Share) -> Prepared:
        self._relay = Relay(self._team, self._plan.reads.requests, order.circles)
        return self._locate(self._relay.own)

    def _locate(self, requests: list[Request]) -> Prepared:
        plan = self._plan
        plan.reads.locate(requests, self._options.check_first, plan.findings.problems.append)
        return plan.report(is_to_be_checked=plan.reads.has_first_pass)

    def check(self, order: Check) -> Prepared:
        self._plan.reads.check(self._options.progress)
        return self._plan.report()

    def read(self, order: Read) -> None:
        plan = self._plan
        needs_a_way_back = order.risk and self._options.check_first
        self._undos.append(self._way_back(Risk(order.risk)) if needs_a_way_back else None)
        self._overwritten |= plan.tensors.overwritten
        plan.reads.fill(self._options.progress)

    def pass_on(self, order: PassOn) -> str | None:
        return self._relay.run(self._workspace.slots)

    def read_the_rest(self, order: ReadTheRest) -> None:
        Scatter(self._plan.view.checkpoint, self._relay.others).run()

    def _way_back(self, risk: Risk) -> Callable[[], None] | None:
        undo = Undo(self._target, self._plan.exposure)
        replacements = self._plan.tensors.replacements

        def go_back() -> None:
            replacements.undo()
            undo.run()

        return go_back if undo.prepare(self._plan.reads.overwritten, risk) else None

    def _restore(self) -> None:
        plan = self._plan
        with self._restoring():
            tell_autograd(plan.reads.requests)
            for step in (*plan.steps, *plan.last_steps):
                step()
            if isinstance(self._generators, dict):
                generators.restore_globals(untagged(self._generators))
        if isinstance(self._generators, str):
            plan.findings.skipped.append(f"random generators: left as they are, because {self._generators}")

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        folder = self._plan.view.checkpoint.folder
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
        checkpoint = self._plan.view.checkpoint
        skipped = tuple(dict.fromkeys((*self._plan.findings.skipped, *loaded.skipped)))
        warn_of_fallback(checkpoint.folder, damage)
        for warning in self._plan.findings.warnings:
            log.warning("%s", warning)
        if mended := self._plan.reads.mended:
            log.warning(
                "%s is damaged in %s. The target's frozen weights have the right bytes, so nothing is lost.",
                checkpoint.folder,
                some_of(mended, 3),
            )
        if skipped and self._options.resuming:  # which returns only the step
            log.warning("Not restored from %s: %s.", checkpoint.folder, some_of(skipped))
        log.info("Loaded %s.", checkpoint.folder)
        return LoadResult(
            checkpoint.folder.public, checkpoint.manifest.step, skipped, tuple(damage), time.monotonic() - self._began
        )


def _generators_for(team: Team, checkpoint: OpenCheckpoint) -> dict[str, Any] | str:
    """This rank's saved generators, or why it gets none. Two ranks must never get the same."""
    has_same_size = checkpoint.ranks == team.size
    saved = None
    if has_same_size or checkpoint.ranks == 1:
        saved = checkpoint.generators(team.rank if has_same_size else 0)
    here = generators.place_in_job()
    there = saved.get("job") if saved else None
    if saved and checkpoint.ranks == 1 and there == here:  # it was this rank that saved alone
        return saved
    if not has_same_size:
        return "none were saved" if checkpoint.ranks == 1 and not saved else "the number of ranks has changed"
    if saved and team.size == 1 < here[1] and isinstance(there, tuple) and there[:1] != here[:1]:
        return "another rank saved them"
    return saved or "none were saved"
