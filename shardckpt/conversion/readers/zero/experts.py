"""The experts of MoE and AutoEP layers, which each expert-parallel rank numbers from 0."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardckpt.conversion.readers.zero.files import Tag
from shardckpt.conversion.readers.zero.part import Part
from shardckpt.conversion.readers.zero.partitions import NotByParameterError
from shardckpt.conversion.readers.zero.slices import Stacked, joined_fields
from shardckpt.format.boxes import Shape
from shardckpt.format.envelope import natural
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.deepspeed import affine

EXPERT = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]{1,9})(\..*)")
_Fields = dict[str, dict[str, Any]]


def stacked_layers(saved: dict[str, Any]) -> list[dict[str, Any]]:
    return saved.get("ds_autoep_layers") or saved.get("autoep_layers") or []


def stacked_prefixes(saved: dict[str, Any]) -> tuple[str, ...]:
    """How the names of the parameters start that stack several experts."""
    return tuple(f"{layer['expert_key_prefix']}." for layer in stacked_layers(saved))


def add_experts(part: Part, tag: Tag, is_stage3: bool) -> None:
    """Under ZeRO-3 they have no files of their own."""
    counts, number = part.saved.get("num_experts"), part.place.number
    if not isinstance(counts, list) or is_stage3:
        return
    # Experts that are dealt out over the tensor-parallel ranks are saved only by the rank that has them.
    model_ranks = {key[:2]: key[2] for key in tag.experts.names}
    stacks = {layer["moe_layer_id"] for layer in stacked_layers(part.saved)}
    for layer, count in enumerate(counts):
        tag.experts.require((layer, at, model_ranks.get((layer, at), number)) for at in range(natural(count)))
        if layer in stacks:
            files = [tag.experts.tree(layer, at, model_ranks[layer, at]) for at in range(count)]
            for name in (key.removesuffix(".0") for key, value in files[0].items() if isinstance(value, TensorLeaf)):
                part.model[name] = Stacked([file[f"{name}.{at}"] for at, file in enumerate(files)])
            continue
        for at in range(count):
            if (layer, at, number) in tag.experts.names:
                part.model.update(tag.experts.tree(layer, at, number))


def require_experts(parts: list[Part], tag: Tag, slices: int) -> None:
    """Of each layer, a stage has every expert once, or once for each of its slices."""
    for first in range(0, len(parts), slices):
        counts, stage = parts[first].saved.get("num_experts"), range(first, first + slices)
        for layer, count in enumerate(counts if isinstance(counts, list) and tag.experts.names else ()):
            holders = [[at for at in stage if (layer, expert, at) in tag.experts.names] for expert in range(count)]
            for expert, found in enumerate(holders):
                if not found or len(found) < max(map(len, holders)):
                    tag.experts.require((layer, expert, at) for at in stage)


@dataclass
class ExpertGroup:
    """How the ranks share the parameters of one master. Any other parameters count as those of one expert."""

    ranks: list[list[int]]  # for each expert-parallel rank, the data-parallel ranks that split its parameters
    shapes: dict[str, Shape]
    counts: dict[str, int]  # of the experts, by the prefix of their names
    maps: dict[str, Any]  # of the parameters that stack several experts

    def joined(self, by_rank: list[_Fields]) -> _Fields:
        """From the parameters of each expert-parallel rank to those of the whole model."""
        found = {}
        for name, shape in self.shapes.items():
            if name in self.maps:
                splits = [affine.split_in(self.maps[name], rank, shape) for rank in range(len(by_rank))]
                found[name] = joined_fields([each[name] for each in by_rank], splits, shape)
            elif len(by_rank) == 1:
                found[name] = by_rank[0][name]
            else:
                prefix, local, rest = EXPERT.fullmatch(name).groups()  # type: ignore[union-attr]
                each = self.counts[prefix] // len(by_rank)
                found |= {f"{prefix}{at * each + int(local)}{rest}": own[name] for at, own in enumerate(by_rank)}
        return found


def expert_parallel_size(settings: dict[str, Any]) -> int:
    return int(settings["name"].removeprefix("ep_size_")) if settings.get("moe") else 1


def expert_group(
    part: Part, settings: dict[str, Any], shapes: dict[str, Shape], partitions: int | None, ranks: int
) -> ExpertGroup:
    layers = stacked_layers(part.saved)
    maps = {name: mapping for layer in layers for name, mapping in _maps_of(layer).items() if name in shapes}
    size = len(next(iter(maps.values()))["ranks"]) if maps else expert_parallel_size(settings)
    if (maps or settings.get("moe")) and size * (partitions or ranks // size) != ranks:
        raise NotByParameterError
    stacks = stacked_prefixes(part.saved)
    if not maps and any(name.startswith(stacks) for name in shapes):  # nothing says which rank has which expert
        raise NotByParameterError
    counts = _expert_counts(part.model) if size > 1 else {}
    return ExpertGroup(_data_parallel_ranks(part, size, ranks), shapes, counts, maps)


def _data_parallel_ranks(part: Part, size: int, ranks: int) -> list[list[int]]:
    """Those of each of `size` expert-parallel ranks."""
    width = ranks // size
    if part.setting("use_data_before_expert_parallelism"):
        return [list(range(at * width, (at + 1) * width)) for at in range(size)]
    return [list(range(at, ranks, size)) for at in range(size)]


def _expert_counts(names: Iterable[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for match in filter(None, map(EXPERT.fullmatch, names)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return counts


def _maps_of(layer: dict[str, Any]) -> dict[str, Any]:
    return layer.get("affine_maps", {}).get("params", {})
