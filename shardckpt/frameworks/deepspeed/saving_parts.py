"""Captures a target whose model is spread over the ranks, once they know what they have in common."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardckpt.errors import RankError, UsageError
from shardckpt.format.boxes import Box, Shape
from shardckpt.format.trees import lookup, tensors_in
from shardckpt.frameworks.deepspeed.arrangement import Arrangement, arrangements
from shardckpt.frameworks.deepspeed.parallel import needs_engine
from shardckpt.frameworks.deepspeed.parameters import splits
from shardckpt.host.tensors import Held, Holders, Pace
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import Team
from shardckpt.state.capture import Capture
from shardckpt.state.target import Target
from shardckpt.state.temporary import Changes, with_changes_undone
from shardckpt.state.tensors.sums import combined, part_sums
from shardckpt.text import dotted, shown


class Repeat(Message):
    """One rank's share of a tensor, and of its optimizer state, that other parts of the model should hold too."""

    key: str
    slice: int  # -1 where all slices should have the same
    sums: Sequence[tuple[str, Box, int]]  # each field's part sums


class PartReport(Message):
    place: int
    places: Sequence[tuple[str, int, int]]  # each way in which the model is spread: its name, our number, the total
    shapes: Sequence[tuple[str, Shape]]  # of the whole tensors that it has slices of
    repeats: Sequence[Repeat]


class PartVerdict(Message):
    uneven: Sequence[str]  # slices that do not agree on the shape of the whole
    same: Sequence[tuple[int, str]]  # by place: repeats that an earlier part stores
    copies: Sequence[tuple[int, str]]  # and those that differ from that part's


def capture_of_parts(target: Target, team: Team) -> Capture | None:
    """None where every rank has the same model."""
    parts = [_Part(each) for each in arrangements(target) if not each.part.is_whole]
    if not parts:
        _refuse_slices_without_engine(target)
        return None
    capture = _captured(target, parts)
    verdicts = team.exchange([part.report(capture) for part in parts], _judge_each)
    if any([part.obey(verdict) for part, verdict in zip(parts, verdicts, strict=True)]):
        capture = _captured(target, parts)
    for part in parts:
        part.finish(capture)
    return capture


def _refuse_slices_without_engine(target: Target) -> None:
    if target.engines:
        return
    for path, view in target.modules.items():
        is_partitioned = splits(next(iter(view.tensors.values()), None))
        if is_partitioned and any(map(needs_engine, view.tensors.values())):
            raise UsageError(f"Only its engine knows how {shown(path)} is spread over the ranks. Pass the engine.")


def _captured(target: Target, parts: list["_Part"]) -> Capture:
    def capture(changes: Changes) -> Capture:
        for part in parts:
            part.arrangement.apply(part.names, changes)
        return Capture(target)

    return with_changes_undone(capture)


class _Part:
    def __init__(self, arrangement: Arrangement) -> None:
        self.arrangement, self._place = arrangement, arrangement.part.place.number
        self._spreads = {name: each for name, each in arrangement.spreads.items() if name in arrangement.view.keys}
        self.names = {name: arrangement.usual_name(name) for name in self._spreads}
        self._stored_elsewhere: list[str] = []

    def _held(self, capture: Capture, name: str, weight: bool = True) -> Iterator[tuple[str, Held]]:
        """The tensor and its optimizer state."""
        target, arrangement = capture.target, self.arrangement
        key = dotted(target.parameter_paths[id(arrangement.view.tensors[name])])
        nodes = [lookup(capture.tree, (*path, "state", key)) for path in target.optimizers]
        for at, held in tensors_in([weight and lookup(capture.tree, (*arrangement.path, self.names[name])), nodes]):
            yield dotted(at), held

    def report(self, capture: Capture) -> PartReport:
        part, repeats = self.arrangement.part, []
        for name, spread in self._spreads.items():
            if spread.is_repeated:
                sums = [
                    (f"{field} {held.dtype} {held.shape}", box, total)
                    for field, held in self._held(capture, name)
                    for box, total in part_sums(held)
                ]
                repeats.append(Repeat(self.names[name], part.slice.number if spread.is_slice else -1, sums))
        places = [(name, *place) for name, place in {"model": part.place, **part.expert_places}.items()]
        shapes = [(self.names[name], spread.split.shape) for name, spread in self._spreads.items() if spread.split]
        return PartReport(self._place, places, shapes, repeats)

    def obey(self, verdict: PartVerdict) -> bool:
        """Returns whether a name has changed."""
        before = dict(self.names)
        uneven, same, copies = set(verdict.uneven), set(verdict.same), set(verdict.copies)
        for name, key in before.items():
            if (self._place, key) in copies:
                self.names[name] = self.arrangement.copy_name(name)
            elif key in uneven:
                self.names[name] = self.arrangement.slice_name(name)
            if (self._place, key) in same:
                self._stored_elsewhere.append(name)
        return self.names != before

    def finish(self, capture: Capture) -> None:
        for name in self._stored_elsewhere:
            # ZeRO cuts each part at other places, so two parts' boxes would overlap.
            for _, held in self._held(capture, name):
                if held.form.is_split:
                    held.form, held.data = held.form._replace(boxes=()), ()
        for name, spread in self._spreads.items():
            # State that is not laid out like its slice may differ between slices, which are no replicas.
            for _, held in self._held(capture, name, weight=False) if spread.split else ():
                if not held.form.is_split and not held.form.holders.are_unrelated:
                    held.form = held.form._replace(holders=Holders(), pace=Pace.ANY_TIME)


def _judge_each(reports: list[list[PartReport]]) -> list[PartVerdict]:
    return [_judge(each) for each in zip(*reports, strict=True)]


def _judge(reports: Sequence[PartReport]) -> PartVerdict:
    numbers: dict[tuple[str, int], set[int]] = {}
    shapes: dict[str, set[Shape]] = {}
    sums: dict[tuple[str, int], dict[int, dict[str, dict[Any, int]]]] = {}
    for report in reports:
        for way, number, total in report.places:
            numbers.setdefault((way, total), set()).add(number)
        for key, shape in report.shapes:
            shapes.setdefault(key, set()).add(shape)
        for repeat in report.repeats:
            fields = sums.setdefault((repeat.key, repeat.slice), {}).setdefault(report.place, {})
            for field, box, total in repeat.sums:
                fields.setdefault(field, {}).setdefault(box, total)  # a buffer is stored from its lowest rank
    if any(len(found) < total for (_, total), found in numbers.items()):
        raise RankError(
            "The ranks that save hold only a part of the model. Every rank that holds a part must call save "
            "(so not with alone=True)."
        )
    same: list[tuple[int, str]] = []
    copies: list[tuple[int, str]] = []
    for (key, _), by_place in sums.items():
        digests = {at: {f: combined(s.items()) for f, s in by_place[at].items()} for at in sorted(by_place)}
        first, *others = digests
        for place in others:
            (same if digests[place] == digests[first] else copies).append((place, key))
    return PartVerdict([key for key, found in shapes.items() if len(found) > 1], same, copies)
