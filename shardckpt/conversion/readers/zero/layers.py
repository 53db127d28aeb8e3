"""The files of a pipeline's layers, which do not say which stage wrote them."""

from typing import Any

from shardckpt.conversion.readers.zero.files import Tag
from shardckpt.conversion.readers.zero.part import Part, is_same
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import cast
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.deepspeed.parallel import TIED
from shardckpt.state.optimizers.flat_state import MASTER


def add_layers(stages: list[Part], tag: Tag, number: int) -> None:
    """Takes the parts that have the slice of that number. A layer that none of them names goes to the first."""
    free = {at: tag.layers.source(at, number) for at in sorted({key[0] for key in tag.layers.names})}
    for part in stages:
        names = [*part.state, *(part.saved.get("buffer_names") or ())]
        own = sorted({int(name.partition(".")[0]) for name in names if not name.startswith(TIED)})
        tag.layers.require((at, number) for at in own)
        for at in own:
            _give(part, f"{at}.", free.pop(at))
    tied = _add_tied_modules(stages, free)
    for at, layer in free.items():
        if at not in tied:
            _give(stages[0], f"{at}.", layer)


def _give(part: Part, prefix: str, layer: Source) -> None:
    part.model.update((f"{prefix}{name}", value) for name, value in layer.tree.items())
    versions = layer.details(()).get("versions", {})
    part.versions.update((f"{prefix}{name}".rstrip("."), version) for name, version in versions.items())


def _add_tied_modules(stages: list[Part], layers: dict[int, Source]) -> set[int]:
    """Returns the numbers of the layers that hold one."""
    tied: set[int] = set()
    for part in stages:
        for prefix, masters in _ties_of(part).items():
            # A tied module is saved under the number of each layer that uses it, so only its values tell them.
            found = [at for at, layer in layers.items() if _holds(layer.tree, masters)]
            if found:
                _give(part, prefix, layers[found[-1 if part is stages[-1] else 0]])
            else:  # a layer with a forward_fn has no file
                dtype = _usual_dtype(stages)
                part.model.update((prefix + name, cast(each, dtype or each.dtype)) for name, each in masters.items())
            tied.update(found)
    return tied


def _ties_of(part: Part) -> dict[str, dict[str, TensorLeaf]]:
    ties: dict[str, dict[str, TensorLeaf]] = {}
    for name, fields in part.state.items():
        if name.startswith(TIED):
            key, _, rest = name.removeprefix(TIED).partition(".")
            ties.setdefault(f"{TIED}{key}.", {})[rest] = fields[MASTER]
    return ties


def _holds(layer: dict[str, Any], masters: dict[str, TensorLeaf]) -> bool:
    return all(name in layer and is_same(layer[name], cast(each, layer[name].dtype)) for name, each in masters.items())


def _usual_dtype(stages: list[Part]) -> str | None:
    return next((part.model[name].dtype for part in stages for name in part.state if name in part.model), None)
