"""Which checkpoints stay, and deleting the others."""

from dataclasses import dataclass

from shardckpt.format import names
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.numbers import check_whole_number
from shardckpt.run.verify import findings_in
from shardckpt.text import log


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
