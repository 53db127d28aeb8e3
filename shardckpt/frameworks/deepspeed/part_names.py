"""The names of tensors that belong to one part of a parallel model. See "Parts of a model" in the spec."""

import re
from typing import NamedTuple

from shardckpt.frameworks.deepspeed.model_part import Place

SLICE = "slice"  # a slice of a tensor, of which nobody says how it is split
COPY = "copy"  # what one part holds of a tensor that is meant to be the same in several, and is not
JOINED = "joined"  # a module's detail: the axis and the number of slices of each tensor that a conversion joined
_SIGN = ".@"
_ENDING = re.compile(rf"({SLICE}|{COPY})([0-9]{{1,9}})of([0-9]{{1,9}})")


class PartName(NamedTuple):
    name: str
    kind: str
    place: Place

    def __str__(self) -> str:
        return f"{self.name}{_SIGN}{self.kind}{self.place}"

    @classmethod
    def parse(cls, text: object) -> "PartName | None":
        if type(text) is not str or _SIGN not in text:
            return None
        name, _, ending = text.rpartition(_SIGN)
        match = _ENDING.fullmatch(ending)
        return cls(name, match[1], Place(int(match[2]), int(match[3]))) if match else None
