"""The optimizer of one model-parallel rank: by parameter where the files name them, and otherwise for each rank."""

from typing import Any

from shardckpt.conversion.readers.pickle_values import plain_shape
from shardckpt.conversion.readers.zero import zenflow
from shardckpt.conversion.readers.zero.experts import ExpertGroup, expert_group, expert_parallel_size
from shardckpt.conversion.readers.zero.files import Tag
from shardckpt.conversion.readers.zero.part import Part, inner_state
from shardckpt.conversion.readers.zero.partitions import FlatGroup, NotByParameterError
from shardckpt.conversion.tensors import cast
from shardckpt.errors import UnsupportedError
from shardckpt.format.trees import leaves
from shardckpt.frameworks.deepspeed.engine_state import DATA_FIRST, ROUND_ROBIN, STAGE_3, partition_name
from shardckpt.frameworks.deepspeed.model_part import Place
from shardckpt.state.optimizers.flat import ORDERING
from shardckpt.state.optimizers.flat_state import MASTER

_MASTERS = ("fp32_flat_groups", "single_partition_of_fp32_groups", "fp32_groups_flat", "fp32_groups")


def is_stage3(wrapper: dict[str, Any]) -> bool:
    return "fp32_flat_groups" in wrapper


def _masters(wrapper: dict[str, Any]) -> list[Any]:
    return next(([tensor for _, tensor in leaves(wrapper[key])] for key in _MASTERS if key in wrapper), [])


def _keys(wrapper: dict[str, Any]) -> list[tuple[int, Any]]:
    """For each master, its group and its key in the state."""
    return [(at, key) for at, group in enumerate(inner_state(wrapper)["param_groups"]) for key in group["params"]]


def as_partition(wrapper: dict[str, Any], with_masters: bool = True) -> dict[str, Any]:
    inner, masters = inner_state(wrapper), _masters(wrapper)
    if not masters:
        return inner
    saved = [
        {"shape": master.shape, "state": inner["state"].get(key, {}), **({MASTER: master} if with_masters else {})}
        for master, (_, key) in zip(masters, _keys(wrapper), strict=True)
    ]
    return {"masters": saved, "param_groups": inner["param_groups"]}


def add_stage0(part: Part, tag: Tag) -> None:
    """Its files name no parameters. With experts, each expert-parallel rank has a file."""
    files, number = tag.expert_optimizers, part.place.number
    wrappers: dict[str, Any] = {partition_name(part.place): part.saved.get("optimizer")}
    if part.saved.get("num_experts"):
        first = files.tree(*min(files.names, default=(0, number)))["optimizer"]
        sizes = [expert_parallel_size(group) for group in inner_state(first)["param_groups"]] if first else []
        model_ranks = {key[0]: key[1] for key in files.names}
        size = max([*sizes, max(model_ranks) + 1])
        files.require((rank, model_ranks.get(rank, number)) for rank in range(size))
        own = (rank for rank in range(size) if (rank, number) in files.names)
        wrappers = {
            partition_name(part.place, "ep", Place(at, size)): files.tree(at, number)["optimizer"] for at in own
        }
    part.wrapper = next(iter(wrappers.values()), {}) or {}
    part.partitions = {name: as_partition(wrapper) for name, wrapper in wrappers.items() if wrapper}


def join_zero(part: Part, wrappers: list[dict[str, Any]]) -> None:
    """Takes what each data-parallel rank of the part saved."""
    part.wrapper, part.zero_wrappers = wrappers[0], wrappers
    try:
        groups = _groups(part, wrappers)
        _add_fields(part, groups, wrappers)
    except NotByParameterError:
        if is_stage3(wrappers[0]) and not part.state:
            raise UnsupportedError("Its files do not say which rank has which expert.") from None
        keep_by_rank(part)


def keep_by_rank(part: Part) -> None:
    """Only the masters stay by parameter."""
    part.state, part.groups = {name: {MASTER: fields[MASTER]} for name, fields in part.state.items()}, []
    for rank, wrapper in enumerate(part.zero_wrappers):
        name = partition_name(part.place, "dp", Place(rank, len(part.zero_wrappers)))
        part.partitions[name] = as_partition(wrapper, with_masters=not part.state) | {ORDERING: _ordering(part)}


def _ordering(part: Part) -> dict[str, bool]:
    found = {STAGE_3: is_stage3(part.wrapper)}
    if isinstance(part.setting(), dict):
        # Stage 3 ignores that setting, as does BF16_Optimizer, which has no loss scaler.
        obeys = "loss_scaler" in part.wrapper and not found[STAGE_3]
        found[ROUND_ROBIN] = obeys and bool(part.setting("zero_optimization", ROUND_ROBIN))
        found[DATA_FIRST] = bool(part.setting(DATA_FIRST))
    return found


_Groups = list[tuple[ExpertGroup, list[FlatGroup]]]  # for each master: its parameters on each expert-parallel rank


def _groups(part: Part, wrappers: list[dict[str, Any]]) -> _Groups:
    """Gives the part its masters, and under ZeRO-3 its weights."""
    first, groups = wrappers[0], []
    state: dict[str, dict[str, Any]] = {}
    if not part.saved.get("param_shapes"):
        raise NotByParameterError
    settings, masters = inner_state(first)["param_groups"], list(map(_masters, wrappers))
    for number, ((at, _), named) in enumerate(zip(_keys(first), part.saved["param_shapes"], strict=True)):
        shapes = {name: plain_shape(shape) for name, shape in named.items()}
        paddings = (first.get("param_alignment_paddings") or {number: None})[number]
        experts = expert_group(part, settings[at], shapes, _partition_count(first, number), len(wrappers))
        shared = [[masters[rank][number] for rank in ranks] for ranks in experts.ranks]
        shapes, transposed = zenflow.in_memory(part, shapes, is_stage3(first))
        flats = [FlatGroup(shapes, transposed, each, is_stage3(first), paddings) for each in shared]
        cuts = [flat.cut(each) for flat, each in zip(flats, shared, strict=True)]
        state |= experts.joined([{name: {MASTER: master} for name, master in cut.items()} for cut in cuts])
        groups.append((experts, flats))
    part.state = state
    if is_stage3(first):
        for name, fields in state.items():
            part.model[name] = cast(fields[MASTER], part.model.get(name, _any_weight(part)).dtype)
    return groups


def _partition_count(wrapper: dict[str, Any], number: int) -> int | None:
    if described := wrapper.get("ds_zero_partition_groups"):
        return described[number]["partition_count"]
    counts = wrapper.get("partition_count")
    return counts[number] if isinstance(counts, list) else None


def _any_weight(part: Part) -> Any:
    """AutoEP's experts have no placeholder under ZeRO-3, which would give their dtype."""
    return part.model[next(name for shapes in part.saved["param_shapes"] for name in shapes if name in part.model)]


def _add_fields(part: Part, groups: _Groups, wrappers: list[dict[str, Any]]) -> None:
    settings = inner_state(wrappers[0])["param_groups"]
    members: list[list[str]] = [[] for _ in settings]
    for (at, key), (experts, flats) in zip(_keys(wrappers[0]), groups, strict=True):
        states = [
            flat.state(
                [inner_state(wrappers[rank])["state"].get(key, {}) for rank in ranks], settings[at].get("use_muon")
            )
            for flat, ranks in zip(flats, experts.ranks, strict=True)
        ]
        for name, fields in experts.joined(states).items():
            part.state[name] |= fields
            members[at].append(name)
    part.groups = [{**group, "params": names} for group, names in zip(settings, members, strict=True)]
