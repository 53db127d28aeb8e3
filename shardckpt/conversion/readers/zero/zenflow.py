"""What ZenFlow changes in DeepSpeed's files."""

import re
from typing import Any

from shardckpt.conversion.readers.zero.part import Part
from shardckpt.conversion.tensors import FileTensor
from shardckpt.format.boxes import Shape
from shardckpt.text import log

_FIRST_WITH_STAGE_3 = (0, 18, 1)


def _settings(part: Part) -> dict[str, Any] | None:
    found = part.setting("zero_optimization", "zenflow")
    return found if isinstance(found, dict) else None


def overlaps_step(part: Part) -> bool:
    return bool((_settings(part) or {}).get("overlap_step"))


def warn_if_it_may_be_hidden(part: Part) -> None:
    """For stage 3, where only the config shows it."""
    version = tuple(map(int, re.findall(r"\d{1,9}", str(part.saved.get("ds_version")))[:3]))
    # ZenFlow needs DeepSpeed's CPU Adam, and only that has both settings.
    is_cpu_adam = any({"bias_correction", "amsgrad"} <= group.keys() for group in part.groups)
    if not isinstance(part.setting(), dict) and version >= _FIRST_WITH_STAGE_3 and is_cpu_adam:
        log.warning(
            "DeepSpeed stored only the path of this run's config, so it is taken to have no zenflow section. If it has "
            "one, every matrix comes out transposed: load the folder with DeepSpeed instead, and save the engine."
        )


def in_memory(part: Part, shapes: dict[str, Shape], is_stage3: bool) -> tuple[dict[str, Shape], set[str]]:
    """From the shapes that the files list, those in the flat tensors, and the names of the transposed ones."""
    matrices = {name for name, shape in shapes.items() if len(shape) == 2}
    if is_stage3:  # which lists the transposed shapes
        return shapes, matrices if _settings(part) is not None else set()
    transposed = {name for name in matrices if _lies_by_columns(part.model.get(name), shapes[name])}
    return {name: shape[::-1] if name in transposed else shape for name, shape in shapes.items()}, transposed


def _lies_by_columns(weight: Any, shape: Shape) -> bool:
    """Below stage 3 it depends on the version, and shows in the weight, which is a view of a flat tensor too."""
    return isinstance(weight, FileTensor) and (weight.shape, weight.strides) == (shape, (1, shape[0]))
