"""Which checkpoints stay, and deleting the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from shardckpt.format import names
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.numbers import check_whole_number
from shardckpt.run.verify import findings_in
from shardckpt.stream.workspace import Workspace
from shardckpt.text import log

T = TypeVar("T")


def beyond_keep(
    checkpoints: Iterable[T],
    keep: int,
    *,
    order: Callable[[T], Any],
    is_spared: Callable[[T], bool],
    counts: Callable[[T], bool] = lambda _: True,
) -> list[T]:
    """The checkpoints that come, by `order`, before the last `keep` that count. The first in that order is first."""
    ranked = sorted(checkpoints, key=order)
    counted = list(filter(counts, ranked))
    if len(counted) < keep:
        return []
    first_kept = order(counted[-keep])
    return [each for each in ranked if order(each) < first_kept and not is_spared(each)]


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
        newest_full = _newest_full(run)

        def is_spared(folder: Committed) -> bool:
            is_milestone = self.keep_every and folder.step is not None and folder.step % self.keep_every == 0
            return bool(folder is newest_full or folder.pins or is_milestone)

        return beyond_keep(
            [folder for folder in run.committed if not folder.problem],
            max(1, (self.keep or 1) - coming),
            order=lambda folder: folder.manifest.sequence,
            is_spared=is_spared,
            counts=lambda folder: not folder.is_marked,  # a marked one may still be withdrawn by its writer
        )

    @staticmethod
    def rests_on_older(run: Run, surplus: list[Committed]) -> bool:
        """Whether a full checkpoint is to go while the newest, which was just written, is only a partial one."""
        return bool(surplus and run.committed[0].manifest.partial) and any(not f.manifest.partial for f in surplus)

    def proven_surplus(self, run: Run, workspace: Workspace, coming: int = 0) -> list[Committed]:
        """The surplus, once the checkpoints that are to take its place have been read and found intact."""
        while surplus := self.surplus(run, coming):
            heirs = {next(f for f in run.committed if not f.problem and not f.is_marked), _newest_full(run)}
            lost = {folder for folder in heirs if folder and findings_in(folder, workspace)}
            if not lost:
                break
            run.committed = [folder for folder in run.committed if folder not in lost]
        return surplus


def _newest_full(run: Run) -> Committed | None:
    return next((f for f in run.committed if not (f.problem or f.is_marked or f.manifest.partial)), None)


def clearable_debris(run: Run) -> list[Folder]:
    """The run's debris, without folders that were cleared already and stay only for someone else's files."""
    return [
        folder
        for folder in run.debris
        if all(map(names.is_ours, folder.entries))
        or any(map(names.is_ours, folder.entries.keys() - {names.INCOMPLETE}))
    ]
