"""load and resume."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypedDict

from typing_extensions import Unpack

import shardckpt.frameworks.built_in  # noqa: F401 (now, so that the first call has nothing left to import)
from shardckpt.api.session import current_session
from shardckpt.api.teams import team_for
from shardckpt.arguments import checked
from shardckpt.host.interpreter import unhindered
from shardckpt.host.workers import ProgressCallback
from shardckpt.loading.loader import Loader, LoadResult
from shardckpt.loading.options import ReadOptions
from shardckpt.nodes.spread import joined, locate_run
from shardckpt.run.selectors import selector
from shardckpt.state.target import Target
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, StorageOptions, locate, locate_physically
from shardckpt.storage.node_local import NodeLocal


class LoadOptions(TypedDict, total=False):
    """docs/api.md and docs/resuming.md describe each."""

    strict: bool
    skip: Collection[str]
    rename: Mapping[str, str] | None
    resize: Collection[str] | None
    rank: int | None
    check_first: bool
    fallback: PathLike | None
    storage_options: StorageOptions
    progress: ProgressCallback | None
    group: Any
    alone: bool
    timeout: float | timedelta | None


def load(
    target: Any, dir: PathLike | NodeLocal, *, step: int | str | None = None, **options: Unpack[LoadOptions]
) -> LoadResult:
    """Fills `target` from the newest intact checkpoint in `dir`, or from exactly the one that is named.

    It changes nothing until every byte has matched its digest, unless `check_first` is false.
    """
    result = _load(target, dir, step, options, resuming=False)
    assert result
    return result


def resume(
    target: Any, dir: PathLike | NodeLocal, *, step: int | str | None = None, **options: Unpack[LoadOptions]
) -> int:
    """`load`, and the random generators too. Returns the step, or 0 where nothing was ever committed.

    A job begins with it, so the target has nothing to lose, and is filled as the bytes are checked.
    """
    result = _load(target, dir, step, options, resuming=True)
    return (result.step or 0) if result else 0


def resume_from_tiers(
    target: Any,
    dir: PathLike | NodeLocal,
    local: NodeLocal,
    *,
    step: int | str | None = None,
    **options: Unpack[LoadOptions],
) -> int:
    """`resume`, from the newest checkpoint of both."""
    result = _load(target, dir, step, options, resuming=True, local=local)
    return (result.step or 0) if result else 0


def load_entries(target: Any, dir: PathLike, keys: Collection[str], **options: Unpack[LoadOptions]) -> None:
    """Loads those entries of `target`. Unlike skipped ones, the parameters of the others get their optimizer state."""
    _load(target, dir, None, {"check_first": False, **options}, resuming=False, keys=keys)


def _load(
    given: Any,
    dir: PathLike | NodeLocal,
    step: int | str | None,
    options: LoadOptions,
    resuming: bool,
    keys: Collection[str] | None = None,
    local: NodeLocal | None = None,
) -> LoadResult | None:
    if unknown := options.keys() - LoadOptions.__annotations__.keys():
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    call = f"{'resume' if resuming else 'load'}(step={step})"
    session = current_session()
    team = team_for(call, session.store_clients, options)
    with session.one_at_a_time, team, ExitStack() as stack, unhindered():
        options = arguments = checked({**options, "dir": dir, "step": step})
        dir = arguments["dir"]
        location = locate_run(dir)
        tier = locate_run(local) if local else None
        stack.enter_context(explaining(f"load from {location}"))
        stack.enter_context(joined(tier or location, team, session.workspace))
        fallback = options.get("fallback")
        read_options = ReadOptions(
            dir=location,
            local=tier,
            fallback=None if fallback is None else locate(fallback),
            physical=locate_physically(dir),
            step=selector(step),
            strict=options.get("strict", True),
            skip=_paths(options.get("skip")),
            rename=options.get("rename") or {},
            resize=_paths(options.get("resize")),
            rank=options.get("rank"),
            progress=session.one_at_a_time.as_callback(options.get("progress")),
            resuming=resuming,
            check_first=options.get("check_first", not resuming),
        )
        target = Target(given, session.frameworks)
        if keys is not None:
            target.keep_only(keys)
        loader = Loader(team, target, read_options, session.workspace)
        result = loader.run()
        if resuming:
            session.runs.accepted = set(loader.turned if step is not None else ())
        return result


def _paths(given: Collection[str] | None) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given or ())
