"""Reads every byte of a checkpoint from the device, and reports everything that is wrong."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.errors import DamagedError
from shardckpt.format.boxes import whole
from shardckpt.format.index import ShardRecord
from shardckpt.format.trees import tensors_in
from shardckpt.host.workers import ProgressCallback
from shardckpt.host.workspace import Workspace
from shardckpt.run import beside, later_metrics
from shardckpt.run.folders import Committed, Folder, StockCheck
from shardckpt.run.listing import Run
from shardckpt.run.scanning import RESCANS
from shardckpt.run.selectors import Selector, deleted_meanwhile, one_checkpoint, refuse_unreadable
from shardckpt.run.trainer.output import run_at
from shardckpt.run.trainer.stock import Stock
from shardckpt.shards.reading.ranges import everything
from shardckpt.shards.reading.reader import Damage, ShardReader, size_problem
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.storage.location import Location
from shardckpt.text import dotted


@dataclass(frozen=True)
class Finding:
    """Something that is wrong at `path`, and the tensors that it costs."""

    path: Path | str
    problem: str
    tensors: tuple[str, ...] = ()


@dataclass(frozen=True)
class VerifyResult:
    """True when nothing is wrong. Without `checksums`, the format lets only its structure and sizes be checked."""

    checked: tuple[Path | str, ...]
    findings: tuple[Finding, ...]
    checksums: bool = True
    parts: tuple[tuple[Path | str, str], ...] = ()  # those of `checked` that are one machine's, each with which

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


def verify_run(
    location: Location, step: Selector, workspace: Workspace, progress: ProgressCallback | None, check_stock: StockCheck
) -> VerifyResult:
    for _ in range(RESCANS):
        folders = _chosen(run_at(location), step)
        checked, findings = [], []
        for folder in folders:
            if not isinstance(folder, Committed):
                findings.append(Finding(folder.location.public, str(folder.problem)))
            elif found := findings_in(folder, workspace, progress, check_stock):
                findings += found
            elif not folder.is_still_there():  # pruned meanwhile
                continue
            checked.append(folder.location.public)
        if checked:
            parts = tuple((folder.location.public, part) for folder in folders if (part := folder.parts.at_hand))
            return VerifyResult(tuple(checked), tuple(findings), not any(isinstance(f, Stock) for f in folders), parts)
    raise deleted_meanwhile(folders[-1])


def _chosen(run: Run, step: Selector) -> list[Folder]:
    if isinstance(step, str):
        return [one_checkpoint(run, step)]
    refuse_unreadable([folder for folder in run.unreadable if step in (None, folder.step)])
    folders = [f for f in (*run.without_manifest, *reversed(run.committed)) if step in (None, f.step)]
    if not folders:
        raise run.not_found(step)
    return folders


def findings_in(
    folder: Committed,
    workspace: Workspace,
    progress: ProgressCallback | None = None,
    check_stock: StockCheck | None = None,
    with_export: bool = True,
) -> list[Finding]:
    try:
        if check_stock and isinstance(folder, Stock):
            problems = check_stock(folder.location, progress)
        else:
            problems = _problems(folder.open(workspace), progress, folder.parts.elsewhere)
            in_files_beside = beside.problems(folder, with_export=with_export)
            _, in_metrics = later_metrics.read_all(folder.location, folder.entries)
            costing_no_tensor = filter(None, (folder.parts.problem, *in_files_beside, in_metrics))
            problems.update(dict.fromkeys(costing_no_tensor, ()))
    except DamagedError as error:
        problems = {str(error): ()}
    except FileNotFoundError:
        if not _was_pruned(folder):
            raise
        return []
    findings = [Finding(folder.location.public, *found) for found in problems.items()]
    if findings and _was_pruned(folder):
        return []
    folder.note_damage(bool(findings))
    return findings


def _was_pruned(folder: Committed) -> bool:
    now = folder.afresh()
    return not now.problem and not folder.is_same_as(now)


def _problems(
    checkpoint: OpenCheckpoint, progress: ProgressCallback | None, elsewhere: Collection[str]
) -> dict[str, tuple[str, ...]]:
    problems: dict[str, list[str]] = {}
    shards: dict[str, ShardRecord] = {}
    named: list[tuple[str, StoredTensor]] = []
    try:
        named += [(dotted(path), tensor) for path, tensor in tensors_in(checkpoint.tree)]
    except DamagedError as error:
        problems[str(error)] = []
    for rank in range(checkpoint.ranks):
        try:
            shards.update((shard.name, shard) for shard in checkpoint.shards([rank]) if shard.name not in elsewhere)
            named += _own_tensors(checkpoint, rank)
            checkpoint.generators(rank)
        except DamagedError as error:
            problems[str(error)] = []
    damage = _damage(checkpoint, shards, progress)
    problems.update((lost.message, []) for lost in damage)
    for name, tensor in named:
        for message in reasons_lost(tensor, damage):
            problems.setdefault(message, []).append(name)
    return {problem: tuple(tensors) for problem, tensors in problems.items()}


def _own_tensors(checkpoint: OpenCheckpoint, rank: int) -> Iterator[tuple[str, StoredTensor]]:
    for path, value in checkpoint.stored_own_values(rank).items():
        yield from ((f"{dotted(at)} (rank {rank})", tensor) for at, tensor in tensors_in(value, path))


def _damage(
    checkpoint: OpenCheckpoint, shards: dict[str, ShardRecord], progress: ProgressCallback | None
) -> list[Damage]:
    """One message for each damaged shard, on every range of it that is lost."""
    damage: list[Damage] = []
    wanted = {shard: everything(shard) for shard in shards.values()}
    ShardReader(checkpoint.locator, checkpoint.workspace, from_device=True, damage=damage).read(wanted, progress)
    damage.sort(key=lambda lost: (lost.shard.name, lost.start, lost.stop))
    messages = {lost.shard.name: lost.message for lost in reversed(damage)}
    for name, shard in shards.items():
        file = checkpoint.locator.locate(name)
        if problem := size_problem(file, file.stat(), shard.size):
            messages[name] = problem
            damage.append(Damage(shard, 0, 0, problem))
    return [lost._replace(message=messages[lost.shard.name]) for lost in damage]


def reasons_lost(tensor: StoredTensor, damage: list[Damage]) -> set[str]:
    try:
        boxes = tensor.boxes if tensor.number < 0 else [whole(tensor.shape)]  # a rank's own may be a part
        pieces = [piece for box in boxes for piece in tensor.pieces(box)]
    except DamagedError as error:
        return {str(error)}
    return {
        lost.message
        for piece, _ in pieces
        for lost in damage
        if lost.shard.name == piece.shard.name and lost.start < piece.start + piece.length and piece.start < lost.stop
    }
