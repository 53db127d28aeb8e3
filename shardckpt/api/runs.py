"""checkpoints, prune, pin and unpin."""

from pathlib import Path

from shardckpt.api.session import session_after_saves_to
from shardckpt.errors import UsageError
from shardckpt.format import names
from shardckpt.run import claims
from shardckpt.run.folders import Checkpoint, Committed
from shardckpt.run.listing import Run
from shardckpt.run.pins import DEFAULT_PIN, add_pin, move_pin, pin_file
from shardckpt.run.pruning import Pruning
from shardckpt.run.retention import KeepBest, Retention
from shardckpt.run.selectors import again_if_pruned, one_checkpoint, selector
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate


def checkpoints(dir: PathLike, *, fallback: PathLike | None = None) -> list[Checkpoint]:
    """Every folder of a run: those without a manifest, then the committed ones from the oldest to the newest."""
    location = locate(dir)
    with explaining(f"list {location}"):
        run = Run(location, locate(fallback) if fallback else None)
        if not run.folders and (run.names or not location.stat()):
            raise run.not_found()
    return [
        folder.describe() for folder in (*run.debris, *run.without_manifest, *reversed(run.committed), *run.unreadable)
    ]


def delete_run(dir: PathLike) -> None:
    """Deletes a whole run. Trainers keep each checkpoint in a run of its own, and decide themselves when it goes."""
    location = locate(dir)
    with explaining(f"delete {location}"):
        if location.is_link:
            return location.remove()
        for folder in Run(location).folders:
            claims.delete(folder)
        location.remove_folder_if_empty()


def prune(
    dir: PathLike,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: KeepBest = None,
    damaged: bool = False,
    dry_run: bool = False,
    fallback: PathLike | None = None,
) -> list[Path | str]:
    """Deletes debris and the checkpoints that `keep`, `keep_every` and `keep_best` do not cover. Returns their folders.

    The newest checkpoint is verified first. Damaged ones go only with `damaged=True`.
    """
    retention, location = Retention.checked(keep, keep_every, keep_best), locate(dir)
    spare = locate(fallback) if fallback else None
    workspace = session_after_saves_to(location, spare).workspace
    with explaining(f"prune {location}"):
        run = Run(location, spare)
        if run.is_one_checkpoint:
            raise UsageError(f"{location} is one checkpoint. Prune the run folder that holds it.")
        if not run.folders:
            raise run.not_found()
        for best, _ in retention.keep_best:
            if not best.ranked(run.committed):  # a misspelt name would cost the best ones
                raise best.not_found(run)
        pruning = Pruning(run, retention, workspace)
        broken = pruning.confirm_damage(everywhere=damaged)
        debris, surplus = list(filter(claims.is_abandoned, pruning.debris())), pruning.surplus(prove=True)
        broken = [folder for folder in broken if damaged and not folder.pins]
        if dry_run:
            return [folder.location.public for folder in (*debris, *surplus, *broken)]
        gone = pruning.delete_debris(debris) + pruning.delete_surplus(surplus) + pruning.delete(broken, "it is damaged")
        if pruning.failures:
            raise pruning.failures[0]
        return [folder.location.public for folder in gone]


def pin(dir: PathLike, *, step: int | str | None = None, label: str = DEFAULT_PIN) -> Path | str:
    """Exempts a checkpoint from pruning. A `label` such as "best" moves here from the checkpoint that had it."""
    location = locate(dir)
    scanner = session_after_saves_to(location).runs.scanner

    def pin_one(picked: list[Committed]) -> Path | str:
        run = Run(location)
        picked.append(folder := one_checkpoint(run, selector(step)))
        add_pin(folder, label)
        if run.is_one_checkpoint and names.parse_folder(location.name):
            run = Run(location.parent)
        for changed in (folder, *move_pin(run, label, folder)):
            scanner.forget(changed.location)
        return folder.location.public

    with explaining(f"pin a checkpoint in {location}"):
        return again_if_pruned(pin_one)


def unpin(dir: PathLike, *, step: int | str | None = None) -> Path | str:
    """Removes all of a checkpoint's pins."""
    location = locate(dir)
    scanner = session_after_saves_to(location).runs.scanner
    with explaining(f"unpin a checkpoint in {location}"):
        folder = one_checkpoint(Run(location), selector(step))
        for label in folder.pins:
            (folder.location / pin_file(label)).remove()
        scanner.forget(folder.location)
    return folder.location.public
