"""Finds, for a rank's part of a parallel model, which saved names are its own."""

from typing import Any

from shardckpt.format.trees import ABSENT, lookup, replaced
from shardckpt.format.values import Path, Tree
from shardckpt.frameworks.deepspeed.arrangement import Arrangement, arrangements
from shardckpt.frameworks.deepspeed.model_part import Place, Spread
from shardckpt.frameworks.deepspeed.part_names import COPY, JOINED, SLICE, PartName
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.temporary import Changes
from shardckpt.state.tensors.marks import Split
from shardckpt.text import shown, some_of


def arranged(plan: LoadPlan, saved: Tree, changes: Changes) -> Tree:
    """Shows the target under the names that the checkpoint has, and gives the tree without other parts' entries."""
    by_path = {each.path: each for each in arrangements(plan.target)}
    gone: list[Path] = []
    taken: set[tuple[str, Place]] = set()
    for path in plan.target.modules:
        entries = _dict_at(saved, path)
        places = {SLICE: Place(0, 1), COPY: Place(0, 1)}
        if arrangement := by_path.get(path):
            _undo_joins(plan, arrangement)
            saved = _with_own_copies(saved, arrangement.part.place)
            names = {name: _saved_name(plan, arrangement, name, entries) for name in arrangement.view.keys}
            arrangement.apply(names, changes)
            places = {SLICE: arrangement.part.slice, COPY: arrangement.part.place}
            gone += [(*path, name) for name in _spare_ties(arrangement, entries, set(names.values()))]
        gone += [(*path, name) for name in _of_other_parts(plan, path, entries, places)]
        taken.update(places.items())
    if gone:
        gone += _state_of_other_parts(plan, saved, taken)
    return replaced(saved, dict.fromkeys(gone, ABSENT))


def _dict_at(saved: Tree, path: Path) -> dict[Any, Tree]:
    found = lookup(saved, path)
    return found if isinstance(found, dict) else {}


def _with_own_copies(saved: dict[Any, Tree], place: Place) -> dict[Any, Tree]:
    """A conversion keeps the scheduler and the client state of each part that has its own."""
    own = [name for name in map(PartName.parse, saved) if name and name.kind == COPY and name.place == place]
    return {**saved, **{name.name: saved[str(name)] for name in own}}


def _state_of_other_parts(plan: LoadPlan, saved: Tree, taken: set[tuple[str, Place]]) -> list[Path]:
    """The paths of the optimizer state for the slices and copies that this rank does not take."""
    return [
        (*path, "state", str(name))
        for path in plan.target.optimizers
        for name in map(PartName.parse, _dict_at(saved, (*path, "state")))
        if name and (name.kind, name.place) not in taken
    ]


def _undo_joins(plan: LoadPlan, arrangement: Arrangement) -> None:
    """On the layout that a conversion came from, each slice gets back what it had, whatever its marks say."""
    role, place = plan.role_at(arrangement.path), arrangement.part.slice
    for name, tensor in arrangement.view.tensors.items() if role and JOINED in role.details else ():
        local, how = plan.kinds.shape(tensor), lookup(role and role.details, (JOINED, name))
        for axis in (axis for axis in range(len(local)) if how == (axis, place.total)):
            arrangement.spreads[name] = Spread(Split.even(axis, local, place), True)


def _saved_name(plan: LoadPlan, arrangement: Arrangement, name: str, entries: dict[Any, Tree]) -> str:
    names = [name]
    for prefix, others in arrangement.part.other_prefixes.items():
        names += [other + name.removeprefix(prefix) for other in others if name.startswith(prefix)]
    forms = (arrangement.copy_name, arrangement.slice_name, arrangement.whole_name)
    usual = arrangement.usual_name(name)
    found = next((form(each) for each in names for form in forms if form(each) in entries), usual)
    stored, path = entries.get(found), (*arrangement.path, found)
    if PartName.parse(usual) and not PartName.parse(found) and isinstance(stored, StoredTensor):
        if stored.shape != plan.kinds.shape(arrangement.view.tensors[name]) and not plan.findings.is_skipped(path):
            plan.findings.problems.append(
                f"{shown(path)}: the target has a slice of it, and nothing says which. Give the parameter a "
                "partition_dim, or declare it with shardckpt.sharded()"
            )
    return found


def _spare_ties(arrangement: Arrangement, entries: dict[Any, Tree], taken: set[str]) -> list[str]:
    prefixes = tuple(other for others in arrangement.part.other_prefixes.values() for other in others)
    return [name for name in entries if type(name) is str and name.startswith(prefixes) and name not in taken]


def _of_other_parts(plan: LoadPlan, path: Path, entries: dict[Any, Tree], places: dict[str, Place]) -> list[str]:
    """The names that belong to other parts. Those of another layout are noted."""
    others = [name for name in filter(None, map(PartName.parse, entries)) if name.place != places[name.kind]]
    strange = [
        name
        for name in others
        if name.place.total != places[name.kind].total and not plan.findings.is_skipped((*path, name.name))
    ]
    if slices := {shown((*path, name.name)): name.place.total for name in strange if name.kind == SLICE}:
        plan.findings.problems.append(
            f"{some_of(slices, 3)}: saved as {max(slices.values())} tensor-parallel slices, and nothing says how they "
            f"join, so they load only into as many. The target has {places[SLICE].total}"
        )
    if copies := dict.fromkeys(shown((*path, name.name)) for name in strange if name.kind == COPY):
        plan.findings.warnings.append(
            f"{some_of(copies, 3)} differed between the stages or slices that saved {plan.view.checkpoint.folder}. "
            "The first one's copy is taken."
        )
    return list(map(str, others))
