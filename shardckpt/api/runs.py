"""checkpoints, prune, pin and unpin."""

from pathlib import Path

from shardckpt.api.session import current_session
from shardckpt.errors import UsageError
from shardckpt.format import names
from shardckpt.run import claims
from shardckpt.run.folders import Checkpoint, Committed, Folder
from shardckpt.run.listing import Run, one_checkpoint
from shardckpt.run.pins import DEFAULT_PIN, move_pin, pin_file
from shardckpt.run.retention import Retention, clearable_debris
from shardckpt.run.verify import findings_in
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate


def checkpoints(dir: PathLike, *, fallback: PathLike | None = None) -> list[Checkpoint]:
    """Every folder of a run: those without a manifest, then the committed ones from the oldest to the newest."""
    location = locate(dir)
    with explaining(f"list {location}"):
        run = Run(location, locate(fallback) if fallback else None)
        if not run.folders and (run.entries or not location.stat()):
            raise run.not_found()
    return [folder.describe() for folder in (*run.debris, *run.without_manifest, *reversed(run.committed))]


def delete_run(dir: PathLike) -> None:
    """Deletes a whole run. Trainers keep each checkpoint in a run of its own, and decide themselves when it goes."""
    location = locate(dir)
    with explaining(f"delete {location}"):
        for folder in Run(location).folders:
            claims.delete(folder)
        location.remove_folder_if_empty()


def prune(
    dir: PathLike,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    damaged: bool = False,
    dry_run: bool = False,
    fallback: PathLike | None = None,
) -> list[Path | str]:
    """Deletes debris and the checkpoints that `keep` and `keep_every` do not cover. Returns their folders.

    The newest checkpoint is verified first. Damaged ones go only with `damaged=True`.
    """
    retention, location, workspace = Retention(keep, keep_every), locate(dir), current_session().workspace
    with explaining(f"prune {location}"):
        run = Run(location, locate(fallback) if fallback else None)
        if run.is_one_checkpoint:
            raise UsageError(f"{location} is one checkpoint. Prune the run folder that holds it.")
        if not run.folders:
            raise run.not_found()
        doomed: list[Folder] = [
            *filter(claims.is_abandoned, clearable_debris(run)),
            *retention.proven_surplus(run, workspace),
        ]
        if damaged:
            suspects = [folder for folder in run.folders if folder.problem and not folder.pins]
            doomed += [
                folder for folder in suspects if not isinstance(folder, Committed) or findings_in(folder, workspace)
            ]
        return [folder.location.public for folder in doomed if dry_run or claims.delete(folder)]


def pin(dir: PathLike, *, step: int | None = None, label: str = DEFAULT_PIN) -> Path | str:
    """Exempts a checkpoint from pruning. A `label` such as "best" moves here from the checkpoint that had it."""
    location = locate(dir)
    with explaining(f"pin a checkpoint in {location}"):
        run = Run(location)
        folder = one_checkpoint(run, step)
        (folder.location / pin_file(label)).touch()
        folder.location.sync()
        if run.is_one_checkpoint and names.parse_folder(location.name):
            run = Run(location.parent)
        move_pin(run, label, folder)
    return folder.location.public


def unpin(dir: PathLike, *, step: int | None = None) -> Path | str:
    """Removes all of a checkpoint's pins."""
    location = locate(dir)
    with explaining(f"unpin a checkpoint in {location}"):
        folder = one_checkpoint(Run(location), step)
        for label in folder.pins:
            (folder.location / pin_file(label)).remove()
    return folder.location.public
