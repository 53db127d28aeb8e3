"""Which checkpoints stay, and deleting the others."""

from dataclasses import dataclass
from pathlib import Path

from shardckpt.api import claims
from shardckpt.api.run import Committed, Folder, Run, one_checkpoint
from shardckpt.api.verify import findings_in
from shardckpt.errors import UsageError
from shardckpt.format import limits, names
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.text import log

DEFAULT_PIN = "kept"


def check_whole_number(name: str, value: object, allowed: range = range(1, limits.STEPS.stop)) -> None:
    if value is not None and (type(value) is not int or value not in allowed):
        raise UsageError(f"{name} must be a whole number of {allowed.start} or more, not {value!r}.")


def pin_file(label: str) -> str:
    if not isinstance(label, str) or not names.is_pin(names.PIN_PREFIX + label):
        raise UsageError(f"A pin's label is 1 to 64 letters, digits, '-' or '_', not {label!r}.")
    return names.PIN_PREFIX + label


@dataclass(frozen=True)
class Retention:
    keep: int | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        check_whole_number("keep", self.keep)
        check_whole_number("keep_every", self.keep_every)

    def surplus(self, run: Run, coming: int = 0) -> list[Committed]:
        """What may go, oldest first, if `coming` more are about to be committed. Damaged ones neither count nor go."""
        if self.keep is None and self.keep_every is None:
            return []
        if reason := run.ambiguity():
            log.warning(
                "Nothing is pruned in %s: %s. Move or delete the ones that do not belong.", run.location, reason
            )
            return []
        sound = [folder for folder in run.committed if not folder.problem]
        # A marked one may still be withdrawn by its writer.
        settled = [folder for folder in sound if not folder.is_marked]
        count = max(1, (self.keep or 1) - coming)
        return [
            folder
            for folder in reversed(sound)
            if len(settled) >= count
            and folder.manifest.sequence < settled[count - 1].manifest.sequence
            and folder is not _newest_full(run)
            and not folder.pins
            and not (self.keep_every and folder.step is not None and folder.step % self.keep_every == 0)
        ]

    @staticmethod
    def rests_on_older(run: Run, surplus: list[Committed]) -> bool:
        """Whether a full checkpoint is to go while the newest, which was just written, is only a partial one."""
        return bool(surplus and run.committed[0].manifest.partial) and any(not f.manifest.partial for f in surplus)

    def proven_surplus(self, run: Run, coming: int = 0) -> list[Committed]:
        """The surplus, once the checkpoints that are to take its place have been read and found intact."""
        while surplus := self.surplus(run, coming):
            heirs = {next(f for f in run.committed if not f.problem and not f.is_marked), _newest_full(run)}
            lost = {folder for folder in heirs if folder and findings_in(folder)}
            if not lost:
                break
            run.committed = [folder for folder in run.committed if folder not in lost]
        return surplus


def _newest_full(run: Run) -> Committed | None:
    return next((f for f in run.committed if not (f.problem or f.is_marked or f.manifest.partial)), None)


def clearable_debris(run: Run) -> list[Folder]:
    """All of it but folders that hold only the mark and files that are not ours."""
    return [
        folder
        for folder in run.debris
        if all(map(names.is_ours, folder.entries))
        or any(map(names.is_ours, folder.entries.keys() - {names.INCOMPLETE}))
    ]


def move_pin(run: Run, label: str, to: Folder) -> None:
    """Every label but the default one marks a single checkpoint."""
    for folder in run.committed if label != DEFAULT_PIN else ():
        if label in folder.pins and folder.location != to.location:
            (folder.location / pin_file(label)).remove()


def delete_run(dir: PathLike) -> None:
    """For trainers, which keep each checkpoint in a run of its own and decide themselves when it goes."""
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
    retention, location = Retention(keep, keep_every), locate(dir)
    with explaining(f"prune {location}"):
        run = Run(location, locate(fallback) if fallback else None)
        if run.is_one_checkpoint:
            raise UsageError(f"{location} is one checkpoint. Prune the run folder that holds it.")
        if not run.folders:
            raise run.not_found()
        doomed: list[Folder] = [*filter(claims.is_abandoned, clearable_debris(run)), *retention.proven_surplus(run)]
        if damaged:
            suspects = [folder for folder in run.folders if folder.problem and not folder.pins]
            doomed += [folder for folder in suspects if not isinstance(folder, Committed) or findings_in(folder)]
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
