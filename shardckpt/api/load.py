"""load and resume."""

import time
from collections.abc import Collection, Generator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict

import torch
from typing_extensions import Unpack

from shardckpt.api.teams import team_for
from shardckpt.errors import DamagedError, MismatchError, ShardckptError, StorageError, UsageError
from shardckpt.format import names
from shardckpt.format.manifest import SALVAGED, Manifest
from shardckpt.loading.choice import Choice, warn_of_fallback
from shardckpt.loading.plan import LoadPlan
from shardckpt.loading.targets import plan_load
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed, examine
from shardckpt.run.numbers import step_number
from shardckpt.saving import background
from shardckpt.state import fingerprint, generators
from shardckpt.state.leaves import untagged
from shardckpt.state.target import Target
from shardckpt.storage.cancellation import pause
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.stream.lazy import Scatter
from shardckpt.stream.stored import IncompleteFileError, OpenCheckpoint
from shardckpt.stream.workers import ProgressCallback, paused_collection
from shardckpt.text import log, shown, some_of

_LISTED_PROBLEMS = 1000
_TOUCHED = "Part of the target has been overwritten, so do not train on it."


@dataclass(frozen=True)
class LoadResult:
    """`skipped` says what was not loaded and why; `damaged`, why newer checkpoints were passed over."""

    path: Path | str
    step: int | None
    skipped: tuple[str, ...]
    damaged: tuple[str, ...]


class LoadOptions(TypedDict, total=False):
    """docs/api.md describes each."""

    strict: bool
    skip: Collection[str]
    fallback: PathLike | None
    progress: ProgressCallback | None
    group: Any
    alone: bool
    timeout: float | timedelta | None


def load(target: Any, dir: PathLike, *, step: int | None = None, **options: Unpack[LoadOptions]) -> LoadResult:
    """Fills `target` from the newest intact checkpoint in `dir`, or from exactly the one that is named."""
    result = _load(target, dir, step, options, resuming=False)
    assert result
    return result


def resume(target: Any, dir: PathLike, *, step: int | None = None, **options: Unpack[LoadOptions]) -> int:
    """`load`, and the random generators too. Returns the step, or 0 where nothing was ever committed."""
    result = _load(target, dir, step, options, resuming=True)
    return result.step or 0 if result else 0


def _load(given: Any, dir: PathLike, step: int | None, options: LoadOptions, resuming: bool) -> LoadResult | None:
    if unknown := options.keys() - LoadOptions.__annotations__.keys():
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    call = f"{'resume' if resuming else 'load'}(step={step})"
    team = team_for(call, options.get("group"), options.get("alone", False), options.get("timeout"))
    with background.one_at_a_time, team, explaining(f"load from {locate(dir)}"), paused_collection():
        fallback = options.get("fallback")
        places = (locate(dir), None if fallback is None else locate(fallback))
        loader = _Loader(team, Target(given), places, options, resuming)
        orders = _orders(team, places, step_number(step), options.get("strict", True), resuming)
        next(orders)
        order = team.exchange(None, orders.send)
        while order["do"] != "return":
            order = team.exchange(loader.carry_out(order), orders.send)
    return loader.result(order["damage"]) if order["found"] else None


class _Loader:
    """One rank's side: plan, read, finish. All ranks complete each before any begins the next."""

    def __init__(self, team: Team, target: Target, places: Any, options: LoadOptions, resuming: bool) -> None:
        self._team, self._target, self._places, self._options, self._resuming = team, target, places, options, resuming
        self._overwritten: set[Any] = set()

    def carry_out(self, order: dict[str, Any]) -> dict[str, Any]:
        try:
            if order["do"] == "plan":
                return self._plan(order)
            if order["do"] == "read":
                self._overwritten |= self._loading.overwritten
                self._loading.skipped += order["skipped"]
                self._scatter.run(self._options.get("progress"))
                return {}
        except DamagedError as error:
            return {"damage": str(error), "unproven": isinstance(error, IncompleteFileError)}
        self._finish()
        return {}

    def _plan(self, order: dict[str, Any]) -> dict[str, Any]:
        place = self._places[order["place"]]
        folder = place / order["name"] if order["name"] else place
        checkpoint = OpenCheckpoint(folder, Manifest.parse(order["manifest"], folder / names.MANIFEST))
        skip = self._options.get("skip", ())
        self._loading = loading = LoadPlan(
            self._target, checkpoint, self._team.rank, self._team.size, {skip} if isinstance(skip, str) else set(skip)
        )
        plan_load(loading)
        self._generators = None
        if self._resuming and checkpoint.ranks == self._team.size:
            self._generators = checkpoint.generators(self._team.rank)
        if stale := self._overwritten - loading.overwritten:
            loading.problems.append(
                f"{some_of(map(shown, stale), 3)}: read from a damaged checkpoint, and not in this one"
            )
        if not loading.problems:
            self._scatter = Scatter(checkpoint, loading.requests)
            checkpoint.require(shard.name for shard in self._scatter.wanted)
        return {
            "problems": loading.problems[:_LISTED_PROBLEMS],
            "unfit": loading.unfit,
            "unexpected": loading.unexpected,
            "unmatched": loading.unmatched,
            "base": loading.base_sums,
        }

    def _finish(self) -> None:
        loading = self._loading
        try:
            with torch.no_grad():
                # The reads went around autograd, which must learn that these tensors changed.
                torch.autograd.graph.increment_version([r.out for r in loading.requests if not r.out.is_inference()])
                for step in loading.steps:
                    step()
            if self._generators is not None:
                generators.restore_globals(untagged(self._generators))
        except ShardckptError:
            raise
        except Exception as error:
            raise MismatchError(
                f"An object refused its state from {loading.checkpoint.folder}: "
                f"{type(error).__name__}: {error} {_TOUCHED}"
            ) from error
        if self._resuming and self._generators is None:
            why = (
                "none were saved" if loading.checkpoint.ranks == self._team.size else "the number of ranks has changed"
            )
            loading.skipped.append(f"random generators: left as they are, because {why}")

    def result(self, damage: list[str]) -> LoadResult:
        checkpoint, skipped = self._loading.checkpoint, tuple(dict.fromkeys(self._loading.skipped))
        warn_of_fallback(checkpoint.folder, damage)
        if checkpoint.manifest.partial == SALVAGED:
            log.warning("%s was salvaged from a damaged file, so part of its state is missing.", checkpoint.folder)
        if skipped and self._resuming:  # which returns only the step
            log.warning("Not restored from %s: %s.", checkpoint.folder, some_of(skipped))
        log.info("Loaded %s.", checkpoint.folder)
        return LoadResult(checkpoint.folder.public, checkpoint.manifest.step, skipped, tuple(damage))


def _orders(
    team: Team, places: tuple[Location, Location | None], step: int | None, strict: bool, resuming: bool
) -> Generator[dict[str, Any], list[Any], None]:
    """The first rank's side."""
    yield {}
    choice = Choice(*places, step)
    if resuming and choice.is_first_run:
        yield {"do": "return", "found": False}
    deadline, touched = time.monotonic() + team.patience, False
    while True:
        try:
            folder = choice.current()
            if resuming and folder.step is None:
                raise UsageError(f"{folder.location} has no step to resume from. Save with step=, or use load().")
            place = 0 if choice.run.is_one_checkpoint else places.index(folder.location.parent)
            name = "" if choice.run.is_one_checkpoint else folder.location.name
            reports = yield {"do": "plan", "place": place, "name": name, "manifest": folder.manifest_bytes}
            if not any("damage" in report for report in reports):
                skipped = _judge(folder.location, reports, strict, touched)
                reports = yield {"do": "read", "skipped": skipped}
                touched = True
        except DamagedError as error:
            raise DamagedError(f"{error} {_TOUCHED}" if touched else str(error)) from None
        rank, report = next(((rank, report) for rank, report in enumerate(reports) if "damage" in report), (0, None))
        if report is None:
            break
        if rank and report["unproven"] and _is_all_there(folder):
            if time.monotonic() > deadline:
                raise StorageError(
                    f"Rank {rank} does not see what rank 0 sees: {report['damage']} Use a shared filesystem."
                )
            pause(0.2)
        else:
            choice.reject(folder, report["damage"])
    yield {"do": "finish"}
    yield {"do": "return", "found": True, "damage": choice.damage}


def _is_all_there(folder: Committed) -> bool:
    entries = examine(folder.location).entries
    return all(name in entries and entries[name].size == size for name, size in folder.manifest.files.items())


def _judge(folder: Location, reports: list[dict[str, Any]], strict: bool, touched: bool) -> list[str]:
    """Raises with every mismatch of every rank, or returns those that are let pass."""
    problems = [problem for report in reports for problem in report["problems"]]
    unfit = [problem for report in reports for problem in report["unfit"]]
    # Pipeline stages each take a part, so a name is unexpected only where no rank has a place for it.
    unclaimed: dict[str, dict[str, None]] = {}
    shares: dict[tuple[str, int], list[Any]] = {}
    for report in reports:
        for entry, found in report["unexpected"].items():
            unclaimed[entry] = {name: None for name in found if entry not in unclaimed or name in unclaimed[entry]}
        for name, (digest, sums) in report["base"].items():
            shares.setdefault((name, digest), []).extend(sums)
    unfit += [f"{name}: not in the target" for found in unclaimed.values() for name in found]
    unfit += [
        f"{name}: wrong base model: its values are not those that the checkpoint was trained on"
        for (name, digest), sums in shares.items()
        if fingerprint.combined(sums) != digest
    ]
    if all(report["unmatched"] for report in reports):
        problems.append(f"nothing matches. {reports[0]['unmatched']}")
    if not problems and not (strict and unfit):
        return list(dict.fromkeys(unfit))
    listed = list(dict.fromkeys(problems + unfit if strict else problems))
    lines = [f"  {problem}" for problem in listed[:_LISTED_PROBLEMS]] + ["  ..."] * (len(listed) > _LISTED_PROBLEMS)
    advice = (
        "Change the target, or leave entries out with skip=." if problems else "Pass strict=False to load the rest."
    )
    state = _TOUCHED if touched else "Nothing was changed."
    raise MismatchError("\n".join((f"{folder} does not fit the target:", *lines, f"{state} {advice}")))
