"""A run's durable folder and its local tier, as one run for a resume."""

import heapq

from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.scanning import Scanner
from shardckpt.storage.location import Location


class Tiers(Run):
    """Each tier has a sequence of its own, so between them the time of the save decides. Of equals, local is first."""

    def __init__(self, location: Location, fallback: Location | None, local: Location) -> None:
        super().__init__(location, fallback, Scanner(closely=False))
        if not self.is_one_checkpoint:
            self._arrange([*self.folders, *Run(local, scanner=self._scanner).folders])

    def _newest_first(self, committed: list[Committed]) -> list[Committed]:
        local = sorted(filter(_is_local, committed), key=lambda folder: (folder.sequence, _time(folder)), reverse=True)
        return list(heapq.merge(local, super()._newest_first(_durable(committed)), key=_time, reverse=True))

    def rivals(self, folder: Committed, among: list[Committed]) -> str | None:
        return None if _is_local(folder) else super().rivals(folder, _durable(among))

    def stand_ins(self, folder: Committed) -> list[Committed]:
        others = (each for each in self.committed if each.step == folder.step and _is_local(each) != _is_local(folder))
        return list(others)[:1]


def _is_local(folder: Folder) -> bool:
    return folder.location.is_spread


def _durable(folders: list[Committed]) -> list[Committed]:
    return [folder for folder in folders if not _is_local(folder)]


def _time(folder: Committed) -> float:
    return folder.summary.created or 0
