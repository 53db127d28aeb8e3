"""Chooses the folder that a Trainer resumes from. The first rank does this, and reads no more than it has to."""

from pathlib import Path
from typing import NamedTuple

import shardckpt
from shardckpt.api.runs import delete_run
from shardckpt.api.session import session_after_saves_to
from shardckpt.conversion.small_files import read_json
from shardckpt.conversion.verify import check_stock
from shardckpt.format import names
from shardckpt.integrations.transformers import files
from shardckpt.integrations.transformers.files import STOCK_OPTIMIZERS, matching
from shardckpt.run import beside
from shardckpt.run.divergence import going_back, has_diverged
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.scanning import Scanner
from shardckpt.run.search import Search, warn_of_fallback
from shardckpt.run.selectors import one_checkpoint, refuse_unreadable
from shardckpt.run.trainer.output import TrainerOutput, number_of, outer_of, run_at
from shardckpt.run.trainer.stock import STATE_FILE, STATE_KEY, Stock, examine_stock
from shardckpt.run.verify import findings_in
from shardckpt.storage.location import Location, locate
from shardckpt.text import log


class Start(NamedTuple):
    folder: str  # the `checkpoint-N`, which is what the Trainer is given
    checkpoint: str | None = None  # None where the stock Trainer loads the folder
    keys: tuple[str, ...] = ()  # what the checkpoint holds
    is_converted: bool = False  # from the stock Trainer's, for this resume only


class Job(NamedTuple):
    output: Location
    fallback: Location | None
    zero_ranks: int | None  # None without DeepSpeed
    needs_optimizer: bool
    has_frozen_weights: bool
    reads_exports: bool  # as a subclass may


class StartChoice(Search[Folder]):
    def __init__(self, wanted: str | bool, job: Job) -> None:
        self._job, self._workspace = job, session_after_saves_to(job.output).workspace
        candidates = _candidates(wanted, job)
        self._diverged = [f for f in candidates if isinstance(f, Committed) and f.summary.nan and has_diverged(f)]
        turned: dict[Folder, int] = {folder: folder.summary.turned_count for folder in self._diverged}
        super().__init__(sorted(candidates, key=lambda folder: turned.get(folder, 0)))

    def place_of(self, checkpoint: Folder) -> Location:
        return checkpoint.location

    def start(self, damage: str | None) -> Start:
        """`damage` is what the load of the last start has met."""
        if damage:
            self.reject(self.current(), damage)
        while True:
            folder = self.current()
            try:
                start = self._checked(folder)
            except shardckpt.DamagedError as error:
                self.reject(folder, str(error))
            else:
                warn_of_fallback(start.folder, self.damage)
                self._warn_of_divergence(folder)
                return start

    def _warn_of_divergence(self, chosen: Folder) -> None:
        later = [folder for folder in self._diverged if number_of(folder) > number_of(chosen)]
        if later and isinstance(chosen, Committed):
            log.warning("%s", going_back(later[0], chosen))

    def _checked(self, folder: Folder) -> Start:
        refuse_unreadable([folder] if folder.needs_upgrade else [])
        outer = outer_of(folder)
        if not isinstance(folder, Committed):
            raise shardckpt.DamagedError(folder.problem or f"The save of {outer} never finished.")
        if isinstance(folder, Stock):
            return self._stock_start(folder)

        root = beside.root_of(folder)
        state = shardckpt.read(folder.location.path, keys=[STATE_KEY])[STATE_KEY]
        files.write_state_file(Path(root.path), state)
        if outer.parent == self._job.fallback:
            files.copy_missing(Path((self._job.output / outer.name).path), Path(root.path))
        # A load that meets damage has overwritten frozen weights too, which a stock checkpoint may not bring back.
        if folder.problem or (self._job.has_frozen_weights and any(isinstance(f, Stock) for f in self.newest_first)):
            self._prove(folder)
        elif found := beside.problems(folder, with_export=self._job.reads_exports):
            folder.note_damage(True)
            raise shardckpt.DamagedError(found[0])
        return Start(root.path, folder.location.path, self._keys_of(folder))

    def _stock_start(self, folder: Stock) -> Start:
        path = Path(folder.location.path)
        read_json(folder.location / STATE_FILE)
        if not matching(path, *STOCK_OPTIMIZERS):
            if self._job.needs_optimizer and matching(path, "scheduler.pt", "rng_state*"):
                raise shardckpt.DamagedError(
                    f"{folder.location} has no optimizer state. To go on without it, set save_only_model=True."
                )
            log.warning("%s has no optimizer state, so the optimizer and the scheduler start afresh.", folder.location)
        partitions = len(matching(path, "global_step*/*zero_pp_rank_*_optim_states.pt"))
        if not partitions or partitions == self._job.zero_ranks:
            self._prove(folder)  # the stock Trainer checks nothing as it loads
            return Start(str(path))
        run = self._job.output / f".converted-{names.trainer_folder(folder.step)}"
        delete_run(run.path)  # a killed job's
        converted = shardckpt.convert(path, run.path, to="run").path
        return Start(str(path), str(converted), self._keys_of(one_checkpoint(Run(run), None)), is_converted=True)

    def _prove(self, folder: Committed) -> None:
        if findings := findings_in(
            folder, self._workspace, check_stock=check_stock, with_export=self._job.reads_exports
        ):
            raise shardckpt.DamagedError(findings[0].problem)

    def _keys_of(self, folder: Committed) -> tuple[str, ...]:
        return tuple(folder.open(self._workspace).tree)


def _candidates(wanted: str | bool, job: Job) -> list[Folder]:
    """The newest first."""
    if isinstance(wanted, bool):
        return _newest_first(_output_of(job))
    location = locate(wanted)
    number = names.parse_trainer_folder(location.name)
    if job.fallback and location.parent == job.output:
        if found := [f for f in _newest_first(_output_of(job)) if number_of(f) == number]:
            return found[:1]
    if not ((entry := location.stat()) and entry.is_folder):
        raise shardckpt.NotFoundError(f"{location} is not a folder. Check the path.")
    run = run_at(location, closely=False)
    if isinstance(run, TrainerOutput):
        return _newest_first(run)
    if all(folder.is_debris for folder in run.folders):
        return [examine_stock(location)]
    return [one_checkpoint(run, None)]


def _output_of(job: Job) -> TrainerOutput:
    return TrainerOutput(job.output, job.fallback, scanner=Scanner(closely=False))


def _newest_first(output: TrainerOutput) -> list[Folder]:
    """With the unfinished and damaged ones in their places, so that a resume says what it passes over."""
    return sorted(
        output.folders, key=lambda f: (not output.is_outlived(f), number_of(f), getattr(f, "sequence", 0)), reverse=True
    )
