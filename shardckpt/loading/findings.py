"""What one rank finds out about how a checkpoint fits its target."""

from collections.abc import Iterable

from shardckpt.format.values import Path
from shardckpt.loading.collectives import Collectives
from shardckpt.loading.messages import Prepared
from shardckpt.loading.renaming import is_within
from shardckpt.state import fingerprint
from shardckpt.text import dotted, shown

LISTED_PROBLEMS = 1000


class Findings:
    def __init__(self, skip: Iterable[str]) -> None:
        self.problems: list[str] = []  # errors even without strict
        self.unfit: list[str] = []  # errors with strict; otherwise skipped
        self.unexpected: dict[str, list[str]] = {}  # by entry: saved names that this rank has no place for
        self.skipped: list[str] = []
        self.base_sums: dict[str, tuple[int, fingerprint.PartSums]] = {}  # for the base that trainable_only left out
        self.collectives = Collectives()
        self.matched = False
        self.unmatched: str | None = None  # set where this rank loads nothing at all
        self.unused_skips = set(map(str, skip))
        self._skip = tuple(self.unused_skips)

    def is_skipped(self, path: Path) -> bool:
        if not self._skip:
            return False
        name = dotted(path)
        matching = [key for key in self._skip if is_within(name, key)]
        self.unused_skips.difference_update(matching)
        return bool(matching)

    def skips(self, path: Path) -> bool:
        """Like `is_skipped`, and it puts the path in the result."""
        if is_skipped := self.is_skipped(path):
            self.skipped.append(f"{shown(path)}: skipped as asked")
        return is_skipped

    def skips_inside(self, path: Path) -> bool:
        return any(key.startswith(f"{dotted(path)}.") for key in self._skip)

    def missing(self, path: Path) -> None:
        self.unfit.append(f"{shown(path)}: not in the checkpoint")

    def note_unexpected(self, path: Path, names: Iterable[object]) -> None:
        found = [shown((*path, name)) for name in names if not self.skips((*path, name))]
        self.unexpected[shown(path)] = self.unexpected.get(shown(path), []) + found

    def report(self) -> Prepared:
        problems, skips, offers = self.problems[:LISTED_PROBLEMS], sorted(self.unused_skips), self.collectives.offers
        return Prepared(problems, self.unfit, self.unexpected, self.unmatched, self.base_sums, skips, offers)
