"""Reads each part of a tag, and puts the tree together."""

from collections.abc import Iterator
from typing import Any

from shardckpt.conversion.readers.pickle_values import fields_of, plain_shape
from shardckpt.conversion.readers.zero import experts, fp8, optimizers, zenflow
from shardckpt.conversion.readers.zero.files import Tag
from shardckpt.conversion.readers.zero.layers import add_layers
from shardckpt.conversion.readers.zero.merging import Merging
from shardckpt.conversion.readers.zero.part import Part, is_same
from shardckpt.conversion.source import Source, step_in
from shardckpt.conversion.tensors import Assembled
from shardckpt.format.envelope import natural, parsing
from shardckpt.format.manifest import OPTIMIZER, TRAINABLE_ONLY, Role
from shardckpt.frameworks.deepspeed import engine_state
from shardckpt.frameworks.deepspeed.engine_state import COUNTERS, SCHEDULES
from shardckpt.frameworks.deepspeed.model_part import Place
from shardckpt.frameworks.deepspeed.part_names import COPY, JOINED, PartName
from shardckpt.storage.location import Location

_BOOKKEEPING = (
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler "
    "sparse_tensor_module_names dp_world_size mp_world_size checkpoint_parallel_dimensions universal_checkpoint_info "
    "num_experts ds_autoep_layers"
).split()


def read_zero(folder: Location) -> Source:
    tag = Tag(folder)
    tag.models.require([(0, 0)], "model_states.pt")
    with parsing(folder):
        parts = _parts(tag)
        if optimizers.is_stage3(parts[0].wrapper):
            zenflow.warn_if_it_may_be_hidden(parts[0])
        if any(part.partitions for part in parts):  # slices join only if they have the same fields
            for part in parts:
                optimizers.keep_by_rank(part)
        slices = _slices(tag, parts)
        experts.require_experts(parts, tag, slices)
        if parts[0].saved["module"] is None:  # a pipeline, whose layers have files of their own
            for number in range(slices):
                add_layers(parts[number::slices], tag, number)
        for part in parts:
            _tie(part, dict(parts[0].saved.get("shared_params") or {}))
        empty = [name for part in parts for name in _take_placeholders(part)]
        source = _source(parts, Merging(parts, slices))
        source.left_out += [f"model.{name}" for name in empty]
        return source


def _parts(tag: Tag) -> list[Part]:
    first = tag.models.source(0, 0)
    count, ranks = natural(first.tree.get("mp_world_size", 1)), natural(first.tree.get("dp_world_size", 1))
    model_ranks = {key[0]: key[1] for key in tag.optimizers.names}
    if len(model_ranks) == len(tag.optimizers.names) == ranks and len(set(model_ranks.values())) == count:
        # Ulysses numbers its files like slices, but all ranks are partitions of one model.
        return [_part(tag, first, Place(0, 1), [model_ranks.get(rank, 0) for rank in range(ranks)])]
    tag.models.require((0, number) for number in range(count))
    sources = [first, *(tag.models.source(0, number) for number in range(1, count))]
    return [_part(tag, each, Place(at, count), None) for at, each in enumerate(sources)]


def _part(tag: Tag, file: Source, place: Place, model_ranks: list[int] | None) -> Part:
    saved = fp8.unwrapped(file.tree)
    part = Part(place, saved, dict(saved["module"] or {}), dict(file.details(("module",)).get("versions", {})))
    if not (saved.get("param_shapes") or tag.optimizers.names):
        experts.add_experts(part, tag, is_stage3=False)
        optimizers.add_stage0(part, tag)
        return part
    tag.optimizers.require([(0, place.number)], "optim_states.pt")
    wrappers = [tag.optimizers.tree(0, place.number)["optimizer_state_dict"]]
    is_stage3, ranks = optimizers.is_stage3(wrappers[0]), natural(saved["dp_world_size"])

    def keys() -> Iterator[tuple[int, int]]:
        return ((rank, model_ranks[rank] if model_ranks else place.number) for rank in range(1, ranks))

    tag.optimizers.require(keys(), "optim_states.pt")
    wrappers += [tag.optimizers.tree(*key)["optimizer_state_dict"] for key in keys()]
    if is_stage3:
        tag.models.require(keys(), "model_states.pt")
        others = [tag.models.tree(*key) for key in keys()] if saved.get("frozen_param_shapes") else []
        _join_frozen(part, [saved, *others])
    experts.add_experts(part, tag, is_stage3)
    optimizers.join_zero(part, wrappers)
    return part


def _join_frozen(part: Part, ranks: list[dict[str, Any]]) -> None:
    listed = {name: plain_shape(shape) for name, shape in (part.saved.get("frozen_param_shapes") or {}).items()}
    shapes, transposed = zenflow.in_memory(part, listed, is_stage3=True)
    for name, shape in shapes.items():
        fragments = [rank["frozen_param_fragments"][name] for rank in ranks]
        weight = Assembled.from_flat(shape, [(each, 0, each.shape[0]) for each in fragments])
        part.model[name] = weight.transposed() if name in transposed else weight


def _slices(tag: Tag, parts: list[Part]) -> int:
    """The tensor-parallel size. Stages have other names than the first has, and slices the same."""
    if parts[0].saved["module"] is None:
        tag.layers.require([min(tag.layers.names, default=(0, 0))])
        said = parts[0].saved.get("checkpoint_parallel_dimensions", {}).get("tp_degree")
        return natural(said or max(number for _, number in tag.layers.names) + 1)
    return sum(part.saved["module"].keys() == parts[0].saved["module"].keys() for part in parts)


def _tie(part: Part, ties: dict[str, str]) -> None:
    """Only the first rank lists its ties."""
    for alias, name in ties.items():
        if name not in part.model:  # frozen, and left out
            part.model.pop(alias, None)
        elif _is_tied(part, alias, name):
            part.model[alias] = part.model[name]


def _is_tied(part: Part, alias: str, name: str) -> bool:
    """Below stage 3 DeepSpeed goes by addresses, and so lists all tensors that have none as tied."""
    if alias not in part.model:
        return not part.place.number
    return optimizers.is_stage3(part.wrapper) or is_same(part.model[alias], part.model[name])


def _take_placeholders(part: Part) -> list[str]:
    """DeepSpeed does not list the second names of a submodule that has two, and under ZeRO-3 they hold nothing."""
    named = {*part.state, *(part.saved.get("frozen_param_shapes") or ()), *(part.saved.get("buffer_names") or ())}
    entries = part.model.items() if optimizers.is_stage3(part.wrapper) else ()
    empty = [name for name, entry in entries if getattr(entry, "shape", None) == (0,) and name not in named]
    for name in empty:
        del part.model[name]
    return empty


def _source(parts: list[Part], merging: Merging) -> Source:
    first = parts[0]
    source = Source("DeepSpeed checkpoint", {"model": merging.model}, step=step_in(first.saved, "global_steps"))
    versions = {name: version for part in parts for name, version in part.versions.items()}
    source.details(("model",)).update((key, x) for key, x in (("versions", versions), (JOINED, merging.joined)) if x)
    optimizer = merging.optimizer()
    if len(parts) == 1 and first.wrapper is (own := first.saved.get("optimizer")):
        source.tree["optimizer"] = own if "param_groups" in own else {**own, **optimizer}
    elif first.wrapper:
        source.tree["optimizer"] = optimizer
    if first.state:
        source.roles[("optimizer",)] = Role(OPTIMIZER, {"masters": True})
    _add_other_entries(source, parts)
    if _excludes_frozen_parameters(first):
        source.partial = TRAINABLE_ONLY
    return source


def _excludes_frozen_parameters(part: Part) -> bool:
    stage = part.wrapper.get("zero_stage", 1)
    if hasattr(stage, "value"):  # a member of DeepSpeed's enum, as its pickle describes it
        stage = stage.value["args"][0]
    return stage > 1 and part.saved.get("frozen_param_shapes", {}) is None


def _add_other_entries(source: Source, parts: list[Part]) -> None:
    """The first part's, and under its own name each one in which another part differs."""
    entries = _other_entries(parts[0])
    source.tree.update(entries)
    for part in parts[1:]:
        differing = {key: x for key, x in _other_entries(part).items() if not is_same(x, entries.get(key))}
        source.tree.update((str(PartName(key, COPY, part.place)), value) for key, value in differing.items())


def _other_entries(part: Part) -> dict[str, Any]:
    saved, entries = part.saved, {}
    if saved.get("lr_scheduler") is not None:
        entries["scheduler"] = saved["lr_scheduler"]
    entries["engine"] = {name: saved[name] for name in (*COUNTERS, *SCHEDULES) if saved.get(name) is not None}
    if part.wrapper.get("dynamic_loss_scale"):
        scaler = fields_of(part.wrapper.get("loss_scaler", part.wrapper))
        names = (*engine_state.LOSS_SCALE_FIELDS, engine_state.HYSTERESIS)
        entries["engine"]["loss_scale"] = {name: scaler[name] for name in names if name in scaler}
    if zenflow.overlaps_step(part):
        entries["engine"][engine_state.WITHOUT_MOMENTS] = True
    own = {key: value for key, value in saved.items() if key not in (*_BOOKKEEPING, *COUNTERS) and value is not None}
    taken = {"model", *entries}
    return entries | {f"client_{key}" if key in taken else key: value for key, value in own.items()}
