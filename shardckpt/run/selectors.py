"""Picks one checkpoint of a run: the newest, a step's, a pin's, or the best by a metric."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from shardckpt.errors import DamagedError, NotFoundError, StorageError, UnsupportedError, UsageError
from shardckpt.format import names
from shardckpt.format.manifest import Use
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.numbers import step_number
from shardckpt.run.scanning import RESCANS
from shardckpt.text import some_of

Selector = int | str | None
T = TypeVar("T")
F = TypeVar("F", bound=Folder)


class Best(NamedTuple):
    metric: str
    is_highest: bool

    @classmethod
    def parse(cls, text: object) -> "Best | None":
        direction, _, metric = text.partition(":") if isinstance(text, str) else ("", "", "")
        return cls(metric, direction == "max") if direction in ("min", "max") and metric else None

    def __str__(self) -> str:
        return f"{'max' if self.is_highest else 'min'}:{self.metric}"

    def ranked(self, newest_first: Iterable[Committed], below: Use = Use.BUFFER) -> list[Committed]:
        """The best first, and of equals the newest. NaN is never best, as the metric or from that Use up."""
        usable = (folder for folder in newest_first if (folder.summary.worst_turned or 0) < below)
        values = {folder: folder.metrics.get(self.metric) for folder in usable}
        scored = {folder: value for folder, value in values.items() if value is not None and value == value}
        return sorted(scored, key=scored.__getitem__, reverse=self.is_highest)

    def not_found(self, run: Run) -> NotFoundError:
        known = sorted({name for folder in run.committed for name in folder.metrics})
        advice = f"They have {some_of(known)}." if known else "Record it with save(..., metrics=)."
        return NotFoundError(f"No checkpoint in {run.location} has a value for the metric {self.metric}. {advice}")


def selector(step: Any) -> Selector:
    """Digits always mean a step."""
    if not isinstance(step, str):
        return step_number(step)
    if step.isascii() and step.isdigit():
        return step_number(int(step[:30]))
    if not Best.parse(step) and not names.is_pin(names.PIN_PREFIX + step):
        raise UsageError(f"step is a number, min:METRIC, max:METRIC or a pin's label, not {step!r:.80}.")
    return step


def one_checkpoint(run: Run, step: Selector) -> Committed:
    """It never falls back."""
    if not isinstance(step, str):
        return _by_step(run, step)
    if not run.folders:
        raise run.not_found()
    best = Best.parse(step)
    return _by_metric(run, best) if best else _by_pin(run, step)


def _by_step(run: Run, step: int | None) -> Committed:
    """The newest of that step, or of all."""
    among = _of_step(run.committed, step)
    unreadable = _of_step(run.unreadable, step)
    broken = _of_step(run.without_manifest, step)
    if among:
        # Only a later save of the same step stands in its way. The order of an unreadable one is unknown.
        if step is not None:
            unreadable = [folder for folder in unreadable if _is_later(folder, among[0])]
        broken = [folder for folder in broken if folder.step == step and _is_later(folder, among[0])]
    refuse_unreadable(unreadable)
    _refuse_broken(broken)
    if not among:
        raise run.not_found(step)
    require_newest(run, among[0], among)
    return among[0]


def _of_step(folders: list[F], step: int | None) -> list[F]:
    return [folder for folder in folders if step in (None, folder.step)]


def _by_metric(run: Run, best: Best) -> Committed:
    refuse_unreadable([folder for folder in run.folders if folder.needs_upgrade])
    ranked = best.ranked(run.committed) or best.ranked(run.committed, below=Use.WEIGHT)
    if not ranked:
        raise best.not_found(run)
    return ranked[0]


def _by_pin(run: Run, label: str) -> Committed:
    refuse_unreadable([folder for folder in run.unreadable if label in folder.pins])
    if among := [folder for folder in run.committed if label in folder.pins]:
        require_newest(run, among[0], among)
        return among[0]
    _refuse_broken([folder for folder in run.without_manifest if label in folder.pins])
    labels = sorted({each for folder in run.committed for each in folder.pins})
    known = f"The pins are {some_of(labels)}." if labels else "It has no pins."
    raise NotFoundError(f"No checkpoint in {run.location} is pinned as {label}. {known}")


def _refuse_broken(folders: list[Folder]) -> None:
    if folders:
        raise DamagedError(f"{folders[0].problem} Restore it from a backup, or use another checkpoint.")


def refuse_unreadable(folders: list[Folder]) -> None:
    """For checkpoints from a newer release, any of which may be the one that is wanted."""
    if folders:
        raise UnsupportedError(str(folders[0].needs_upgrade))


def require_newest(run: Run, folder: Committed, among: list[Committed]) -> None:
    if reason := run.rivals(folder, among):
        raise UsageError(
            f"Cannot tell the newest checkpoint in {run.location}: {reason}. Pass one checkpoint's own folder."
        )


def _is_later(a: Folder, b: Folder) -> bool:
    first, second = (names.parse_folder(folder.location.name) for folder in (a, b))
    return bool(first and second and first.repeat > second.repeat)


def again_if_pruned(read: Callable[[list[Committed]], T]) -> T:
    """Calls `read`, which adds each checkpoint that it picks to the list, anew if one is deleted under it."""
    for _ in range(RESCANS):
        picked: list[Committed] = []
        try:
            return read(picked)
        except (DamagedError, StorageError, FileNotFoundError):
            if all(folder.is_still_there() for folder in picked):
                raise
    raise deleted_meanwhile(picked[-1])


def deleted_meanwhile(folder: Folder) -> NotFoundError:
    return NotFoundError(f"{folder.location} was deleted while it was being read. Pin it, or raise keep=.")
