"""Deletes one checkpoint by name. Like prune, it proves the stock Trainer's checkpoints as convert reads them."""

from pathlib import Path

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.conversion.verify import check_stock
from shardckpt.errors import UsageError
from shardckpt.format import names
from shardckpt.host.workspace import Workspace
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.owners import QUIET_SECONDS
from shardckpt.run.selectors import Selector, one_checkpoint, refuse_unreadable, selector
from shardckpt.run.trainer.output import run_at
from shardckpt.run.verify import findings_in
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, StorageOptions, locate
from shardckpt.text import some_of


@checking
def remove(
    dir: PathLike,
    *,
    step: int | str,
    force: bool = False,
    fallback: PathLike | None = None,
    storage_options: StorageOptions = None,
) -> Path | str:
    location, spare = locate(dir), locate(fallback) if fallback else None
    workspace = session_after_saves_to(location, spare).workspace
    with explaining(f"delete a checkpoint in {location}"):
        run = run_at(location, spare, check_stock)
        folder = _named(run, selector(step))
        if run.is_one_checkpoint and names.parse_folder(location.name):
            run = Run(location.parent)
        refuse_unreadable([folder] if folder.needs_upgrade else [])
        if folder.pins and not force:
            raise UsageError(f"{folder.location} is pinned as {some_of(folder.pins)}. Pass --force to delete it.")
        if isinstance(folder, Committed) and not force:
            _refuse_the_last(run, folder, workspace)
        if not run.delete(folder, QUIET_SECONDS):
            raise UsageError(f"{folder.location} is not deleted: another process reads it, or has just changed it.")
    return folder.location.public


def _named(run: Run, step: Selector) -> Folder:
    is_committed = any(folder.step == step for folder in run.committed)
    broken = [folder for folder in run.without_manifest if folder.step == step]
    return broken[0] if broken and not is_committed else one_checkpoint(run, step)


def _refuse_the_last(run: Run, folder: Committed, workspace: Workspace) -> None:
    """Another has to be read and found intact. A partial one, or one that has diverged, is no stand-in."""

    def is_intact(each: Committed) -> bool:
        return not (each.needs_upgrade or findings_in(each, workspace, check_stock=check_stock))

    others = [
        each for each in run.committed if each.location != folder.location and each.is_settled and not each.problem
    ]
    others = [each for each in others if folder.summary.partial or not each.summary.partial]
    others = [each for each in others if folder.summary.has_diverged or not each.summary.has_diverged]
    if not any(map(is_intact, others)) and is_intact(folder):
        raise UsageError(f"{folder.location} is the last intact checkpoint to resume from. Pass --force to delete it.")
