"""A Trainer's output folder, seen as one run: the checkpoints in all its `checkpoint-N` folders, ordered by N."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from shardckpt.format import names
from shardckpt.format.beside import Beside
from shardckpt.run import claims
from shardckpt.run.folders import Committed, Folder, StockCheck
from shardckpt.run.identity import KnownRun, own_in_fallback
from shardckpt.run.listing import Run
from shardckpt.run.scanning import RESCANS, Scanner
from shardckpt.run.selectors import Selector
from shardckpt.run.trainer.scanning import Contents, OutputScanner
from shardckpt.run.trainer.stock import (
    OUTLIVED,
    STATE_FILE,
    UNFINISHED,
    Stock,
    examine_stock,
    holds_a_model,
    remove_tree,
)
from shardckpt.storage.location import Location


@dataclass(frozen=True)
class OutputDir:
    """Given to `save` as its folder, it puts the checkpoint into `checkpoint-N`, and applies `keep` to all of those."""

    path: str
    check_stock: StockCheck
    best: int | None = None  # the step of the Trainer's best model
    former_best: int | None = None  # which stays until the new best is committed
    before_commit: Callable[[Location], Beside] = lambda _: {}

    def __fspath__(self) -> str:
        return self.path


class TrainerOutput(Run):
    """`saving` is the step of the save that is looking. Higher ones are an earlier job's, so they count as older."""

    closely_checked = 2

    def __init__(
        self,
        location: Location,
        fallback: Location | None = None,
        owner: KnownRun | None = None,
        check_stock: StockCheck | None = None,
        saving: int | None = None,
        scanner: Scanner | None = None,
    ) -> None:
        self._saving = saving
        self._outlived: set[Location] = set()  # the notes
        super().__init__(location, fallback, scanner, owner)
        self.check_stock = check_stock

    def _folders_in(self, place: Location, listed: set[str]) -> list[Folder]:
        for _ in range(RESCANS):  # the Trainer may add one folder and delete another meanwhile
            numbered = _numbered(listed)
            found = [folder for name in numbered for folder in self._folders_of(place / name)]
            if _numbered(listed := place.names()) == numbered:
                break
        return found

    def _folders_of(self, outer: Location) -> list[Folder]:
        is_older = names.parse_trainer_folder(outer.name) != self._saving
        if is_older and isinstance(self._scanner, OutputScanner):
            listed, folders = self._scanner.contents_of(outer, self._contents_of)
        else:
            listed, folders = self._contents_of(outer)
        self._outlived |= {outer / name for name in listed if name.startswith(OUTLIVED)}
        return folders

    def _contents_of(self, outer: Location) -> Contents:
        with suppress(NotADirectoryError):
            listed = outer.names()
            ours = self._scanner.folders_in(outer, listed)
            if not all(folder.is_debris for folder in ours):
                return Contents(listed, ours)
            stock = examine_stock(outer)
            return Contents(listed, [*ours, stock] if isinstance(stock, Stock) or not ours else ours)
        return Contents(set(), [])

    def _forget(self, folder: Folder) -> None:
        if isinstance(self._scanner, OutputScanner):
            self._scanner.forget(outer_of(folder))

    def _own_among(self, at_home: list[Committed], spare: list[Committed]) -> list[Committed]:
        """One output folder can hold several ids, since an older `checkpoint-N` may have one of its own."""
        ours = [folder for folder in at_home if not isinstance(folder, Stock)]
        related = own_in_fallback(self.location, ours, spare) if ours else []
        return [*related, *own_in_fallback(self.location, [], [folder for folder in spare if folder.summary.home])]

    def _arrange(self, folders: list[Folder]) -> None:
        committed = sorted((folder for folder in folders if isinstance(folder, Committed)), key=self._order)
        for position, folder in enumerate(committed, 1):
            folder.sequence = position
        for each in folders:
            each.place = outer_of(each).parent
        super()._arrange(folders)

    def _order(self, folder: Committed) -> tuple[bool, int, int]:
        number = number_of(folder)
        is_this_jobs = not self.is_outlived(folder) and (self._saving is None or number <= self._saving)
        return is_this_jobs, number, folder.summary.sequence

    def is_outlived(self, folder: Folder) -> bool:
        return _note_of(folder) in self._outlived

    def note_spared(self, folder: Committed) -> None:
        """Or its high N would make it the newest for a resume, in the place of the job that is saving now."""
        with suppress(OSError):
            if not outer_of(folder).is_link:
                _note_of(folder).touch()
        self._forget(folder)

    def ambiguity(self) -> None:
        return None

    def rivals(self, folder: Committed, among: list[Committed]) -> None:
        return None

    @property
    def next_sequence(self) -> int:
        return max((folder.summary.sequence for folder in self.committed), default=0) + 1

    @property
    def run_id(self) -> str | None:
        """That of the newest. Where N is saved again, it is that of its `checkpoint-N`, which thus stays one run."""
        ours = [folder for folder in self.committed if not isinstance(folder, Stock)]
        return ours[0].summary.run if ours else None

    def delete(self, folder: Folder, quiet_limit: float) -> bool:
        """The rest of a `checkpoint-N` goes with its last checkpoint."""
        outer = outer_of(folder)
        self._forget(folder)
        if outer.is_link:  # what it leads to belongs to another job
            newest = next((each for each in self.committed if outer_of(each) == outer), None)
            if folder is not newest:
                return False
            remove_tree(outer)
            return True
        if folder.location == outer:
            return _delete_stock(folder, quiet_limit) if isinstance(folder, Stock) else self._delete_left_over(folder)
        is_last = not folder.is_debris and _inner_names(outer) == {folder.location.name}

        def give_up_the_rest() -> None:
            if is_last and not any(map(names.is_pin, outer.names())):  # with a pin, the rest is a stock checkpoint
                _give_up(outer)

        if not claims.delete(folder, quiet_limit, first=give_up_the_rest):
            return False
        _note_of(folder).remove()
        if not _inner_names(outer):
            rest = examine_stock(outer)
            if not rest.pins and (is_last or self._is_left_over(rest)):
                remove_tree(outer)
        return True

    def _delete_left_over(self, seen: Folder) -> bool:
        outer, now = seen.location, examine_stock(seen.location)
        # One with weights may be the work of a program that is no Trainer.
        if _inner_names(outer) or now.pins != seen.pins or not self._is_left_over(now):
            return False
        remove_tree(outer)
        return True

    def _is_left_over(self, folder: Folder) -> bool:
        """The small files of a save that failed. Those of a save that went to the fallback are still needed."""
        number, numbers = number_of(folder), set(map(number_of, self.committed))
        is_past = number not in numbers and number != self._saving and number < max(numbers, default=0)
        return folder.is_debris and is_past


def run_at(
    location: Location, fallback: Location | None = None, check_stock: StockCheck | None = None, closely: bool = True
) -> Run:
    """What a reader finds there: a run, one checkpoint, or a Trainer's output folder."""
    run = Run(location, fallback, Scanner(closely))
    if run.folders or not _numbered(run.names | (fallback.names() if fallback else set())):
        return run
    output = TrainerOutput(location, fallback, check_stock=check_stock, scanner=Scanner(closely))
    return output if any(isinstance(f, Stock) or f.location != outer_of(f) for f in output.folders) else run


def means_its_model(run: Run, step: Selector) -> bool:
    """An output folder with a model at its top stands for that model, unless one of its checkpoints is asked for."""
    is_asked_for = isinstance(step, str) or any(folder.step == step for folder in run.folders)
    return isinstance(run, TrainerOutput) and holds_a_model(run.names) and (step is None or not is_asked_for)


def outer_of(folder: Folder) -> Location:
    """The `checkpoint-N` that is, or holds, this folder."""
    return folder.location.parent if names.parse_folder(folder.location.name) else folder.location


def number_of(folder: Folder) -> int:
    return names.parse_trainer_folder(outer_of(folder).name) or 0


def _note_of(folder: Folder) -> Location:
    return outer_of(folder) / f"{OUTLIVED}{folder.location.name}"


def _numbered(listed: set[str]) -> list[str]:
    return sorted(name for name in listed if names.parse_trainer_folder(name) is not None)


def _inner_names(outer: Location) -> set[str]:
    return set(filter(names.parse_folder, outer.names()))


def _delete_stock(seen: Stock, quiet_limit: float) -> bool:
    with claims.Claim(seen.location) as claim:  # which a new pin waits for
        now = claim.take_over(seen, quiet_limit)
        if now is None or now.pins != seen.pins or _inner_names(seen.location) or not seen.is_still_there():
            return False
        _give_up(seen.location)
        remove_tree(seen.location)
        return True


def _give_up(outer: Location) -> None:
    """From here on the Trainer's files are debris: half deleted, they pass neither for a checkpoint nor for damage."""
    claims.touch_if_room(outer / UNFINISHED)
    outer.sync()
    (outer / STATE_FILE).remove()
    outer.sync()
