"""What one rank finds out about how a checkpoint fits its target."""

from collections.abc import Iterable

from shardckpt.checkpoint.view import Withheld
from shardckpt.format.values import Path
from shardckpt.loading.plan.names import DottedPaths
from shardckpt.state.tensors import sums
from shardckpt.text import dotted, shown

LISTED_PROBLEMS = 30


class Findings:
    def __init__(self, skip: Iterable[str]) -> None:
        self.problems: list[str] = []  # errors even without strict
        self.unfit: list[str] = []  # errors with strict; otherwise skipped
        self.unexpected: dict[str, list[str]] = {}  # by entry: saved names that this rank has no place for
        self.skipped: list[str] = []
        self.warnings: list[str] = []
        self.base_sums: dict[str, tuple[int, sums.PartSums]] = {}  # for the base that trainable_only left out
        self.objects: set[Path] = set()  # each takes its state as a whole
        self.matched = False
        self.unmatched: str | None = None  # set where this rank loads nothing at all
        self.unused_skips = set(map(str, skip))
        self._skip = DottedPaths(self.unused_skips)

    def is_skipped(self, path: Path) -> bool:
        if not self._skip:
            return False
        matching = self._skip.holding(dotted(path))
        self.unused_skips.difference_update(matching)
        return bool(matching)

    def skips(self, path: Path) -> bool:
        """Like `is_skipped`, and it puts the path in the result."""
        if is_skipped := self.is_skipped(path):
            self.skipped.append(f"{shown(path)}: skipped as asked")
        return is_skipped

    def skips_inside(self, path: Path) -> bool:
        return bool(self._skip) and self._skip.reach_into(dotted(path))

    def missing(self, path: Path) -> None:
        self.unfit.append(f"{shown(path)}: not in the checkpoint")

    def note_unexpected(self, path: Path, names: Iterable[object]) -> None:
        found = [shown((*path, name)) for name in names if not self.skips((*path, name))]
        self.unexpected.setdefault(shown(path), []).extend(found)

    def refuse(self, withheld: Withheld, path: Path) -> None:
        if withheld.is_missing:
            self.unfit.append(f"{shown(path)}: {withheld.reason}")
        else:
            whole = next((path[:end] for end in range(len(path)) if path[:end] in self.objects), path)
            self.problems.append(f"{shown(path)}: {withheld.reason}, or go on without it with skip=[{dotted(whole)!r}]")

    def warn_once(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
