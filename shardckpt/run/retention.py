"""Which checkpoints stay."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import attrgetter
from shlex import quote
from typing import NamedTuple

from shardckpt.errors import UsageError
from shardckpt.format.manifest import Use
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.numbers import check_whole_number
from shardckpt.run.selectors import Best

KeepBest = Mapping[str, int] | str | None


class Judgement(NamedTuple):
    surplus: list[Committed]  # the oldest first
    relied_on: list[Committed]  # those that make the surplus unnecessary
    pinned: list[Committed]  # would be surplus, but for their pins
    essential: list[Committed]  # those of `relied_on` to look at closely


@dataclass(frozen=True)
class Retention:
    keep: int | None = None
    keep_every: int | None = None
    keep_best: tuple[tuple[Best, int], ...] = ()
    favourite: int | None = None  # a step that stays as one of `keep`, as a Trainer's best model does
    former_favourite: int | None = None  # it stays until the coming checkpoint is committed
    needed: Collection[int] = ()  # steps that stay beside all others, since they are yet to be copied

    @classmethod
    def of(cls, keep: int | None, keep_every: int | None, keep_best: KeepBest) -> "Retention":
        counts = {keep_best: 1} if isinstance(keep_best, str) else keep_best or {}
        if not all(Best.parse(key) and n is not None for key, n in counts.items()):
            raise UsageError(f'keep_best is like {{"min:loss": 2}} or {{"max:accuracy": 1}}, not {keep_best!r:.80}.')
        for count in counts.values():
            check_whole_number("Each count of keep_best", count)
        return cls(keep, keep_every, tuple((best, n) for key, n in counts.items() if (best := Best.parse(key))))

    @property
    def prunes(self) -> bool:
        return bool(self.keep or self.keep_every or self.keep_best)

    def flags(self) -> str:
        """The same retention, for `shardckpt prune`."""
        every = [f"--keep-every {self.keep_every}"] if self.keep_every else []
        best = [f"--keep-best {quote(f'{best}={count}')}" for best, count in self.keep_best]
        return " ".join([f"--keep {self.keep or 1}", *every, *best])

    def judge(self, run: Run, coming: int = 0) -> Judgement:
        """If `coming` more are about to be committed. Damaged ones, and a newer release's, neither count nor go."""
        sound = [folder for folder in run.committed if not (folder.problem or folder.needs_upgrade)]
        settled = [folder for folder in sound if folder.is_settled]
        favourites = self._favourites(settled, coming)
        count = self._count_of_newest(settled, favourites, coming)
        newest = settled[:count]
        special = favourites + self._irreplaceable(settled)
        kept = {*newest, *special}
        if len(settled) < len(sound):  # one that is not settled replaces none, but may as well stay
            kept.update(self._irreplaceable(sound), self._favourites(sound, coming))
        older = _older_than_the_last(count, sound)
        beyond = [folder for folder in older if not (folder in kept or self._keeps_step(folder.step))]
        return Judgement(
            surplus=[folder for folder in beyond if not folder.pins],
            relied_on=newest + special,
            pinned=[folder for folder in beyond if folder.pins],
            essential=newest[: run.closely_checked] + special,
        )

    def _favourites(self, folders: list[Committed], coming: int) -> list[Committed]:
        steps = {self.favourite, self.former_favourite if coming else None} - {None}
        return [folder for folder in folders if folder.step in steps] if steps else []

    def _count_of_newest(self, settled: list[Committed], favourites: list[Committed], coming: int) -> int:
        """The coming ones take places among `keep`, and so does a favourite that is older than those."""
        count = max(1, (self.keep or 1) - coming)
        if any(folder.step == self.favourite for folder in favourites if folder not in settled[:count]):
            count = max(1, count - 1)
        return count

    def _keeps_step(self, step: int | None) -> bool:
        if step is None:
            return False
        return step in self.needed or bool(self.keep_every and step % self.keep_every == 0)

    def _irreplaceable(self, newest_first: list[Committed]) -> list[Committed]:
        found = heirs(newest_first)
        has_turned = any(folder.summary.nan for folder in newest_first)
        for best, number in self.keep_best:
            found += best.ranked(newest_first)[:number]
            # NaN in a buffer may be harmless, and then the later ones are as good as their metrics say.
            found += best.ranked(newest_first, below=Use.WEIGHT)[:number] if has_turned else []
        return found


def _older_than_the_last(count: int, folders: list[Committed]) -> list[Committed]:
    """Those that come before the last `count` settled ones, the oldest first."""
    oldest_first = sorted(folders, key=attrgetter("sequence"))
    settled = [folder for folder in oldest_first if folder.is_settled]
    if len(settled) < count:
        return []
    first_kept = settled[-count].sequence
    return [folder for folder in oldest_first if folder.sequence < first_kept]


def heirs(settled: list[Committed]) -> list[Committed]:
    """What a run must be able to go back to: its newest checkpoint and the soundest, and the same of the full ones."""
    full = [folder for folder in settled if not folder.summary.partial]
    return list(dict.fromkeys(folder for among in (settled, full) for folder in (*among[:1], *soundest(among))))


def soundest(newest_first: list[Committed]) -> list[Committed]:
    """The newest that has not diverged, and the newest that is all finite.

    A tensor may have held NaN all along, as a placeholder does, so the second is that in which the fewest have turned.
    """
    usable = next((folder for folder in newest_first if not folder.summary.has_diverged), None)
    return list(filter(None, (usable, min(newest_first, key=lambda f: f.summary.turned_count, default=None))))
