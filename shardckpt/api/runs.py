"""checkpoints, pin and unpin."""

from functools import partial
from pathlib import Path
from typing import Any

from shardckpt.api.one_for_all import as_message, checkpoint_from, on_the_run, public_path
from shardckpt.api.session import current_session, session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.format import names
from shardckpt.run import claims
from shardckpt.run.folders import Checkpoint, Committed
from shardckpt.run.listing import Run
from shardckpt.run.pins import DEFAULT_PIN, add_pin, move_pin, pin_file
from shardckpt.run.selectors import Selector, again_if_pruned, one_checkpoint, selector
from shardckpt.run.trainer.output import run_at
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate
from shardckpt.storage.node_local import NodeLocal


@checking
def checkpoints(
    dir: PathLike | NodeLocal,
    *,
    fallback: PathLike | None = None,
    storage_options: StorageOptions = None,
    group: Any = None,
) -> list[Checkpoint]:
    """Every folder of a run: those without a manifest, then the committed ones from the oldest to the newest."""

    def listed(location: Location) -> list[dict[str, Any]]:
        current_session().runs.wait_for_tidying()
        with explaining(f"list {location}"):
            run = run_at(location, locate(fallback) if fallback else None)
            if not run.folders and (run.names or not location.stat()):
                raise run.not_found()
        folders = (*run.debris, *run.without_manifest, *reversed(run.committed), *run.unreadable)
        return [as_message(folder.describe()) for folder in folders]

    return list(map(checkpoint_from, on_the_run("checkpoints", dir, listed, {"group": group})))


def delete_run(dir: PathLike) -> None:
    """Deletes a whole run. Trainers keep each checkpoint in a run of its own, and decide themselves when it goes."""
    location = locate(dir)
    current_session().runs.wait_for_tidying()
    with explaining(f"delete {location}"):
        if location.is_link:
            return location.remove()
        for folder in Run(location).folders:
            claims.delete(folder)
        location.remove_folder_if_empty()


@checking
def pin(
    dir: PathLike | NodeLocal,
    *,
    step: int | str | None = None,
    label: str = DEFAULT_PIN,
    storage_options: StorageOptions = None,
    group: Any = None,
) -> Path | str:
    """Exempts a checkpoint from pruning. A `label` such as "best" moves here from the checkpoint that had it."""
    return public_path(on_the_run("pin", dir, partial(_pin, selector(step), label), {"group": group}))


def _pin(step: Selector, label: str, location: Location) -> str:
    scanner = session_after_saves_to(location).runs.scanner

    def pin_one(picked: list[Committed]) -> str:
        run = run_at(location)
        picked.append(folder := one_checkpoint(run, step))
        if run.is_one_checkpoint and names.parse_folder(location.name):
            run = Run(location.parent)
        add_pin(folder, label)
        for changed in (folder, *move_pin(run.committed, label, folder.location)):
            scanner.forget(changed.location)
        return folder.location.path

    with explaining(f"pin a checkpoint in {location}"):
        return again_if_pruned(pin_one)


@checking
def unpin(
    dir: PathLike | NodeLocal,
    *,
    step: int | str | None = None,
    storage_options: StorageOptions = None,
    group: Any = None,
) -> Path | str:
    """Removes all of a checkpoint's pins."""
    return public_path(on_the_run("unpin", dir, partial(_unpin, selector(step)), {"group": group}))


def _unpin(step: Selector, location: Location) -> str:
    scanner = session_after_saves_to(location).runs.scanner
    with explaining(f"unpin a checkpoint in {location}"):
        folder = one_checkpoint(run_at(location), step)
        for label in folder.pins:
            (folder.location / pin_file(label)).remove()
        scanner.forget(folder.location)
    return folder.location.path
