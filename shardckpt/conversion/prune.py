"""prune, which is in this layer because it proves the stock Trainer's checkpoints by reading them as convert does."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.conversion.small_files import read_json
from shardckpt.conversion.verify import check_stock
from shardckpt.errors import ShardckptError, UsageError
from shardckpt.format import names
from shardckpt.format.manifest import Use
from shardckpt.run import claims
from shardckpt.run.folders import Folder
from shardckpt.run.listing import Run
from shardckpt.run.pruning import Pruning
from shardckpt.run.retention import KeepBest, Retention
from shardckpt.run.trainer.output import TrainerOutput, outer_of, run_at
from shardckpt.run.trainer.stock import STATE_FILE
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate


@checking
def prune(
    dir: PathLike,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: KeepBest = None,
    damaged: bool = False,
    dry_run: bool = False,
    fallback: PathLike | None = None,
    storage_options: StorageOptions = None,
) -> list[Path | str]:
    """Deletes debris and the checkpoints that `keep`, `keep_every` and `keep_best` do not cover. Returns their folders.

    The newest checkpoint is verified first. Damaged ones go only with `damaged=True`.
    """
    retention, location = Retention.of(keep, keep_every, keep_best), locate(dir)
    spare = locate(fallback) if fallback else None
    workspace = session_after_saves_to(location, spare).workspace
    with explaining(f"prune {location}"):
        run = run_at(location, spare, check_stock)
        _require_prunable(run, location, retention)
        if isinstance(run, TrainerOutput):
            retention = replace(retention, favourite=_best_step(run))
        gone = _prune(Pruning(run, retention, workspace), damaged, dry_run)
        return [folder.location.public for folder in gone]


def _require_prunable(run: Run, location: Location, retention: Retention) -> None:
    if run.is_one_checkpoint:
        raise UsageError(f"{location} is one checkpoint. Prune the run folder that holds it.")
    if not run.folders:
        raise run.not_found()
    for best, _ in retention.keep_best:
        if not best.ranked(run.committed, below=Use.WEIGHT):  # a misspelt name would cost the best ones
            raise best.not_found(run)


def _prune(pruning: Pruning, damaged: bool, dry_run: bool) -> list[Folder]:
    """Returns the folders that have gone, or that would."""
    broken = pruning.confirm_damage(everywhere=damaged)
    debris = list(filter(claims.is_abandoned, pruning.debris()))
    surplus = pruning.surplus(prove=True)
    broken = [folder for folder in broken if damaged and not folder.pins]
    if dry_run:
        return [*debris, *(folder for folder in surplus if not claims.is_being_read(folder)), *broken]
    gone = pruning.delete_debris(debris) + pruning.delete_surplus(surplus) + pruning.delete(broken, "it is damaged")
    if pruning.failures:
        raise pruning.failures[0]
    return gone


def _best_step(output: TrainerOutput) -> int | None:
    """That of the best model, which the Trainer counts on finding when it is resumed."""
    for folder in output.committed:
        with suppress(OSError, ShardckptError):
            best = read_json(outer_of(folder) / STATE_FILE).get("best_model_checkpoint")
            return names.parse_trainer_folder(Path(str(best)).name)
    return None
