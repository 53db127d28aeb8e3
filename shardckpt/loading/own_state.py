"""The parts of an optimizer's state that each rank saved for itself."""

from typing import Any

from shardckpt.format.values import ABSENT, PER_RANK, Path, Tree, leaves, lookup, replaced
from shardckpt.loading.differences import is_equal
from shardckpt.loading.plan import LoadPlan, marks_in, only_other_ranks_saved
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.frameworks import questions
from shardckpt.state.leaves import local_part_of
from shardckpt.state.state_places import MARKED, PLACES
from shardckpt.text import shown


class OwnState:
    def __init__(self, plan: LoadPlan, details: dict[str, Any], path: Path) -> None:
        self._plan, self._details, self._path = plan, details, path

    def places_of(self, path: Path) -> tuple[Any, ...]:
        """What `state_places` recorded for a tensor."""
        places = lookup(self._details, (PLACES, path[len(self._path) :]))
        return places if type(places) is tuple else ()

    def fields_of(self, parameter: Any, saved: Tree, path: Path) -> dict[str, Tree]:
        """One parameter's state as this rank gets it."""
        if self._plan.saved_rank is None and PLACES in self._details:
            saved = replaced(saved, {at: self._common_value((*path, *at)) for at in marks_in(saved)})
        if (fields := self._plan.own(saved, path)) is ABSENT:
            return {}
        # Other fields may be missing by design, as where one rank keeps a preconditioner for all.
        if fields and isinstance(saved, dict) and len(fields) < len(saved) and questions.is_facade(parameter):
            lacking = ((*path, name) for name in saved if name not in fields)
            in_parts = (at for at in lacking if local_part_of(self._first_value(at)) is not ABSENT)
            self._plan.problems += map(only_other_ranks_saved, in_parts)
        return dict(fields)

    def _common_value(self, path: Path) -> Tree:
        """A marked tensor that was the same on all ranks suits any world size. Anything else stays PER_RANK."""
        plan, first = self._plan, self._plan.value_of_rank(0, path)
        if MARKED not in self.places_of(path) or not isinstance(first, StoredTensor):
            return PER_RANK
        others = (plan.value_of_rank(rank, path) for rank in range(1, plan.checkpoint.ranks))
        if not all(isinstance(other, StoredTensor) and is_equal(first, other) for other in others):
            return PER_RANK
        warning = (
            f"{shown(self._path)}: the world size has changed. State that is marked per_rank and was the same on all "
            "ranks goes to each of the new ones."
        )
        if warning not in plan.warnings:
            plan.warnings.append(warning)
        return first

    def _first_value(self, path: Path) -> Tree:
        values = (self._plan.value_of_rank(rank, path) for rank in range(self._plan.checkpoint.ranks))
        return next((value for value in values if value is not ABSENT), ABSENT)

    def warn_of_stranded(self, saved: Tree, path: Path) -> None:
        """For a parameter that this rank lacks. The ranks that need a DTensor's parts reshard or refuse them."""
        drifted = (at for at, _ in leaves(saved, path) if self._plan.role_at(at))
        for at in (*marks_in(saved, path), *drifted):
            value = self._plan.own_value(at)
            if value is not ABSENT and local_part_of(value) is ABSENT and not self._plan.is_skipped(at):
                self._plan.warnings.append(
                    f"{shown(at)}: not loaded, since each rank saved its own and this one no longer has the parameter"
                )
