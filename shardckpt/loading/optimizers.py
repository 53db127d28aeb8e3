"""Plans the load of an optimizer, matching state and hyperparameters by parameter."""

from collections.abc import Callable
from typing import Any

import torch

from shardckpt.format.values import ABSENT, Path, TensorLeaf, map_leaves
from shardckpt.loading.plan import LoadPlan
from shardckpt.state import placement
from shardckpt.state.capture import MASTER
from shardckpt.state.frameworks import pytorch, questions
from shardckpt.stream.lazy import read_box
from shardckpt.stream.stored import StoredTensor
from shardckpt.stream.tensors import torch_dtype
from shardckpt.text import shown, some_of

# These say how a step is computed on this machine, not what it computes.
_KEPT_FROM_TARGET = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class Pairing:
    """Which saved entry each live parameter has, and which saved group each live group."""

    def __init__(self, loading: LoadPlan, groups: list[list[Any]], saved: dict[str, Any], path: Path) -> None:
        self._loading, self._saved, self._path = loading, saved, path
        saved_groups = [group["params"] for group in saved["param_groups"]]
        by_position = [key for keys in saved_groups for key in keys]
        group_of = {key: number for number, keys in reversed(list(enumerate(saved_groups))) for key in keys}
        positional = all(type(key) is int for key in by_position)
        if positional and list(map(len, groups)) != list(map(len, saved_groups)):
            loading.problems.append(
                f"{shown(path)}: saved by position in groups of {list(map(len, saved_groups))} parameters, "
                f"and the target's groups have {list(map(len, groups))}"
            )
            groups = []
        keys = saved_groups if positional and groups else loading.target.parameter_keys(groups)
        self.key_of: dict[int, str | int] = {}
        self.group_numbers: list[int | None] = []
        self.skipped: set[str | int] = set()
        for parameters, names in zip(groups, keys, strict=True):
            for parameter, key in zip(parameters, names, strict=True):
                if loading.skips((key,)) or loading.skips((*path, "state", key)):  # a skipped weight starts afresh
                    self.skipped.add(key)
                    self.key_of[id(parameter)] = key
                elif key in group_of:
                    self.key_of[id(parameter)] = key
                elif type(key) is int:
                    loading.unfit.append(
                        f"{shown(path)}: parameter {key} has no name; put its module in the target too"
                    )
                elif parameter.requires_grad:
                    loading.missing((*path, "state", key))
            exact = [saved_groups.index(names)] if names in saved_groups else None
            self.group_numbers.append(
                self._one_of(exact or sorted({group_of[k] for k in names if k in group_of}), names)
            )
        if groups:
            loading.matched |= len(self.key_of) > len(self.skipped)
            claimed = set(self.key_of.values())
            loading.note_unexpected((*path, "state"), (key for key in saved["state"] if key not in claimed))

    def _one_of(self, numbers: list[int], names: list[Any]) -> int | None:
        settings = [map_leaves(self._settings(number), _comparable) for number in numbers]
        if any(other != settings[0] for other in settings[1:]):
            self._loading.unfit.append(
                f"{shown(self._path)}: {some_of(names, 3)} share a group in the target, "
                "but were saved with different hyperparameters"
            )
            return None
        return numbers[0] if numbers else None

    def _settings(self, number: int) -> dict[str, Any]:
        return {
            key: value for key, value in self._saved["param_groups"][number].items() if key not in _KEPT_FROM_TARGET
        }

    def state_of(self, parameter: Any) -> dict[str, Any]:
        key = self.key_of.get(id(parameter), ABSENT)
        if key in self.skipped:
            return {}
        fields = self._loading.own(self._saved["state"].get(key, {}), (*self._path, "state", key))
        return {} if fields is ABSENT else dict(fields)

    def plan_groups(self, optimizer: Any) -> Callable[[], None]:
        """Returns the step that sets the groups' hyperparameters."""
        numbers = self.group_numbers
        staged = [
            None if number is None else self._loading.stage(self._settings(number), self._path) for number in numbers
        ]
        if known := [number for number in numbers if number is not None]:
            if len(known) == len(numbers):
                self._loading.group_order[id(optimizer.param_groups)] = known, len(self._saved["param_groups"])

        def apply() -> None:
            for group, settings in zip(optimizer.param_groups, staged, strict=True):
                if settings is None:
                    continue
                for key, value in settings().items():
                    if isinstance(group.get(key), torch.Tensor):  # compiled steps hold on to the tensor
                        group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
                    else:
                        group[key] = value

        return apply


def _comparable(leaf: Any, _: Path) -> Any:
    return read_box(leaf).tolist() if isinstance(leaf, TensorLeaf) else leaf


def step_for(optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: torch.Tensor, step: Any) -> Any:
    """DeepSpeed's and Apex's optimizers count in ints, and torch's in tensors."""
    homes = [kind.__module__ for kind in type(optimizer).__mro__[:-2]]
    if any(home.startswith(("deepspeed.", "apex.")) for home in homes):
        return int(step)
    if not isinstance(step, torch.Tensor):
        if not any(home.startswith("torch.optim.") and "sparse" not in home for home in homes):
            return step
        step = torch.tensor(float(step))
    return step.to(parameter.device if group.get("fused") or group.get("capturable") else "cpu", copy=True)


def plan_optimizer(loading: LoadPlan, optimizer: torch.optim.Optimizer, saved: dict[str, Any], path: Path) -> None:
    pairing = Pairing(loading, [group["params"] for group in optimizer.param_groups], saved, path)
    role = loading.checkpoint.roles.get(path)
    planned = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            fields = pairing.state_of(parameter)
            key = pairing.key_of.get(id(parameter))
            if role and role.details.get("masters") and fields.pop(MASTER, None) and parameter.element_size() < 4:
                loading.skipped.append(f"{shown((*path, 'state', key, MASTER))}: the target keeps no fp32 copy")
            current = optimizer.state.get(parameter, {})
            values = {
                name: _plan_field(loading, parameter, name, value, current.get(name), (*path, "state", key, name))
                for name, value in fields.items()
            }
            if values:
                planned.append((group, parameter, values))
    set_groups = pairing.plan_groups(optimizer)
    rest = loading.stage(
        loading.own({k: v for k, v in saved.items() if k not in ("state", "param_groups")}, path), path
    )
    loading.overwritten.add(path)

    def install() -> None:
        state = {}
        for group, parameter, values in planned:
            state[parameter] = fields = {name: value() for name, value in values.items()}
            if "step" in fields:
                fields["step"] = step_for(optimizer, group, parameter, fields["step"])
        set_groups()
        is_stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        if is_stock and not pytorch.optimizer_has_load_hooks(optimizer):
            # All that load_state_dict would add is to cast the state to the parameter's dtype.
            optimizer.state.clear()
            optimizer.state.update(state)
        else:
            _call_load_state_dict(optimizer, state, rest(), undo_casts=is_stock)

    loading.steps.append(install)


def _plan_field(
    loading: LoadPlan, parameter: Any, name: str, saved: Any, current: Any, path: Path
) -> Callable[[], Any]:
    real = loading.real(parameter)
    if not isinstance(saved, StoredTensor) or name == "step":
        staged = loading.stage(saved, path)
        return staged if name == "step" else lambda: map_leaves(staged(), lambda leaf, _: _beside(leaf, real))
    shape = placement.hold(real, path).shape if placement.is_dense(real) else questions.whole_shape(real)
    dtype = torch_dtype(saved.dtype)
    reusable = isinstance(current, torch.Tensor) and placement.is_dense(current) and current.dtype == dtype
    if reusable and not current.is_meta and placement.hold(current, path, like=real).shape == saved.shape:
        tensor = current
    elif saved.shape == shape and placement.is_dense(real):
        tensor = torch.empty_like(real, dtype=dtype, requires_grad=False)
    elif saved.sharded and questions.is_facade(real):
        loading.problems.append(f"{shown(path)}: it is sharded unlike its parameter; take one step before loading")
        return lambda: None
    else:
        # Factored and scalar state has shapes of its own. A moment of another shape belongs to another parameter.
        if name in _PER_ELEMENT:
            loading.fits(saved, shape, path)
        staged = loading.stage(saved, path)
        return staged if not saved.shape else lambda: _beside(staged(), real)
    loading.read_into(placement.hold(tensor, path, like=real), saved, path)
    return lambda: tensor


_PER_ELEMENT = (
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "exp_inf",
    "momentum_buffer",
    "square_avg",
    "sum",
    "acc_delta",
)


def _beside(value: Any, parameter: torch.Tensor) -> Any:
    return value.to(parameter.device) if isinstance(value, torch.Tensor) and value.dim() else value


def _call_load_state_dict(optimizer: Any, state: dict[Any, Any], rest: dict[str, Any], undo_casts: bool) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    position = {id(parameter): at for at, parameter in enumerate(parameters)}
    groups = [{**group, "params": [position[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
    order = optimizer.param_groups
    optimizer.load_state_dict({**rest, "state": {position[id(p)]: f for p, f in state.items()}, "param_groups": groups})
    if order is not optimizer.param_groups:
        order[:] = optimizer.param_groups
        optimizer.param_groups = order
    if not undo_casts:
        return
    for parameter, fields in state.items():
        for name, value in fields.items():
            loaded = optimizer.state[parameter].get(name)
            if isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
                if torch.equal(loaded, value.to(loaded.dtype)):  # otherwise a hook changed it
                    optimizer.state[parameter][name] = value
