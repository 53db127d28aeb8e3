"""What ZenFlow changes in DeepSpeed's files."""

import re
from typing import Any

from shardckpt.conversion.readers.zero.part import Part, inner_state
from shardckpt.conversion.tensors import FileTensor
from shardckpt.format.boxes import Shape
from shardckpt.text import log

_FIRST_WITH_STAGE_3 = (0, 18, 1)


def _settings(part: Part) -> dict[str, Any] | None:
    found = part.setting("zero_optimization", "zenflow")
    return found if isinstance(found, dict) else None


def overlaps_step(part: Part) -> bool:
    """Without the config, it shows in an optimizer that has taken steps and has no state."""
    if _may_be_hidden(part):
        has_stepped = part.saved.get("global_steps", 0) > part.saved.get("skipped_steps", 0)
        return has_stepped and not any(any(inner_state(each)["state"].values()) for each in part.zero_wrappers)
    return bool((_settings(part) or {}).get("overlap_step"))


def _may_be_hidden(part: Part) -> bool:
    # ZenFlow needs DeepSpeed's CPU Adam, and only that has both settings.
    groups = inner_state(part.wrapper)["param_groups"] if part.zero_wrappers else []
    is_cpu_adam = any({"bias_correction", "amsgrad"} <= group.keys() for group in groups)
    return is_cpu_adam and not isinstance(part.setting(), dict)


def warn_if_it_may_be_hidden(part: Part) -> None:
    """For stage 3, where only the config shows it."""
    version = tuple(map(int, re.findall(r"\d{1,9}", str(part.saved.get("ds_version")))[:3]))
    if _may_be_hidden(part) and version >= _FIRST_WITH_STAGE_3:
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
