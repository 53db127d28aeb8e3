"""copy: a verified, resumable copy of a checkpoint into another run folder, with its pins and the files beside it."""

from functools import partial
from typing import Any

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.conversion.copy_job import CopyJob
from shardckpt.conversion.once import once_for_the_job
from shardckpt.conversion.privacy import audience_of_sources
from shardckpt.errors import DamagedError, NotFoundError, UnsupportedError, UsageError
from shardckpt.format import names
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.folders import Committed
from shardckpt.run.selectors import Selector, again_if_pruned, one_checkpoint, selector
from shardckpt.run.trainer.output import run_at
from shardckpt.run.trainer.stock import Stock
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.saving.draft import copy_of
from shardckpt.saving.places import Places
from shardckpt.storage.access import EVERYBODY, Audience, audience_of
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate
from shardckpt.storage.node_local import NodeLocal


@checking
def copy(
    src: PathLike | NodeLocal,
    dst: PathLike,
    *,
    step: int | str | None = None,
    check_space: bool = True,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
    group: Any = None,
) -> SaveResult:
    """Copies one checkpoint into the run folder `dst`. Every byte is checked when read and read back when written."""
    if isinstance(src, NodeLocal):
        from shardckpt.conversion.copy_together import copy_together  # which imports torch

        return copy_together(src, locate(dst), selector(step), check_space, progress, group)
    return _copy_once(locate(src), locate(dst), selector(step), check_space, progress)


@checking
def copy_all(
    src: PathLike,
    dst: PathLike,
    *,
    check_space: bool = True,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> tuple[list[SaveResult], list[str]]:
    """The oldest first, each with links to the one before. Returns the copies, and why any could not be made."""
    origin, destination = locate(src), locate(dst)
    session_after_saves_to(origin, destination)
    with explaining(f"list {origin}"):
        run = run_at(origin, closely=False)
        if not run.committed:
            raise run.not_found()
        audience = audience_of([origin])
    results: list[SaveResult] = []
    problems = [str(folder.problem or folder.needs_upgrade) for folder in (*run.without_manifest, *run.unreadable)]
    for folder in reversed(run.committed):
        if isinstance(folder, Stock):
            problems.append(f"{folder.location} was written by the stock Trainer. Copy it like any other folder.")
            continue
        before = Location(destination.storage, str(results[-1].path)) if results else None
        try:
            own = audience & audience_of([folder.location.parent])
            results.append(_copy_once(folder.location, destination, None, check_space, progress, before, own))
        except (DamagedError, NotFoundError, UnsupportedError) as error:
            if folder.is_still_there():  # or it has been pruned meanwhile
                problems.append(str(error))
    return results, problems


def _copy_once(
    origin: Location,
    destination: Location,
    step: Selector,
    check_space: bool,
    progress: ProgressCallback | None,
    link_from: Location | None = None,
    audience: Audience = EVERYBODY,
) -> SaveResult:
    session = session_after_saves_to(origin, destination)

    def copy_one(picked: list[Committed]) -> SaveResult:
        source = one_checkpoint(run_at(origin, closely=False), step)
        picked.append(source)
        if destination in (source.location, source.location.parent, source.place, _output_of(source)):
            raise UsageError(f"{source.location} is already in {destination}. Copy it to another folder.")
        job = CopyJob(source, destination, audience & audience_of_sources([origin], picked), session.workspace)
        if not (result := job.find_made(progress)):
            checkpoint = source.open(session.workspace)
            draft = copy_of(checkpoint, range(checkpoint.ranks), job.manifest())
            options = job.options(Places(job.home, reuse_from=link_from), check_space, progress)
            with session.transaction_aside(source.step, options) as transaction:
                result = transaction.run(draft)
        job.move_labels(result, session.runs.scanner)
        return result

    with explaining(f"copy {origin} to {destination}"):
        return once_for_the_job(session, partial(again_if_pruned, copy_one), SaveResult, [origin], step, destination)


def _output_of(folder: Committed) -> Location | None:
    outer = folder.location.parent
    return None if names.parse_trainer_folder(outer.name) is None else outer.parent
