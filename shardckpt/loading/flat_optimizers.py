"""Plans the load of an engine's masters and of the optimizer state that goes with them."""

from typing import Any

import torch

from shardckpt.format.boxes import whole
from shardckpt.format.values import Path, lookup
from shardckpt.loading.optimizers import step_for
from shardckpt.loading.pairing import Pairing, in_place_of
from shardckpt.loading.plan import LoadPlan
from shardckpt.state.capture import MASTER
from shardckpt.state.frameworks.neutral import FlatOptimizer, Master
from shardckpt.state.placement import hold_stretch
from shardckpt.stream.lazy import fill
from shardckpt.stream.stored import StoredTensor
from shardckpt.stream.tensors import Request, allocate
from shardckpt.text import shown, some_of


def plan_masters(plan: LoadPlan, optimizer: FlatOptimizer) -> None:
    """Every loaded weight sets its master, or the next step would undo the load. Call it after the modules."""
    for master in optimizer.masters:
        for stretch in master.stretches:
            weight = plan.source_of(stretch.parameter)
            if weight is not None and not stretch.is_the_weight:
                path = plan.target.parameter_paths[id(stretch.parameter)]
                plan.read_into(
                    hold_stretch(master.tensor, stretch, master.sharded),
                    plan.master_of(weight),
                    path,
                    plan.may_resize(stretch.parameter),
                )


def plan_flat_optimizer(plan: LoadPlan, optimizer: FlatOptimizer, saved: dict[str, Any], path: Path) -> None:
    pairing = Pairing(plan, optimizer.parameters_by_group(), saved, path)
    states = {id(s.parameter): pairing.state_of(s.parameter) for master in optimizer.masters for s in master.stretches}
    pairing.warn_of_another_kind(optimizer.kind, optimizer.param_groups)
    if pairing.details.get("masters"):
        for fields in states.values():
            fields.pop(MASTER, None)
    _read_scalars(optimizer, states)
    for master in optimizer.masters:
        _plan_state(plan, master, optimizer.param_groups[master.group], states, pairing, path)
    plan.steps.append(pairing.plan_groups(optimizer.param_groups))
    plan.overwritten.add(path)


def _read_scalars(optimizer: FlatOptimizer, states: dict[int, dict[str, Any]]) -> None:
    """Now, because parameters that share a master must be seen to agree on them before anything changes."""
    requests = []
    for master in optimizer.masters:
        shaped = [s.parameter for s in master.stretches if s.shape]
        scalars = {"step"} | {n for p in shaped for n, v in states[id(p)].items() if getattr(v, "shape", None) == ()}
        for stretch in master.stretches:
            fields = states[id(stretch.parameter)]
            for name in scalars:
                if isinstance(stored := lookup(fields, (name,)), StoredTensor) and whole(stored.shape).volume == 1:
                    fields[name] = allocate(stored.dtype, stored.shape)
                    requests.append(Request(stored, whole(stored.shape), fields[name]))
    fill(requests)


def _plan_state(
    plan: LoadPlan,
    master: Master,
    group: dict[str, Any],
    states: dict[int, dict[str, Any]],
    pairing: Pairing,
    path: Path,
) -> None:
    current = master.stepped_by.state.get(master.tensor, {})
    saved = [(stretch, states[id(stretch.parameter)]) for stretch in master.stretches]
    keys = [pairing.key_of.get(id(stretch.parameter), "a new parameter") for stretch in master.stretches]
    state: dict[str, Any] = {}
    for name in dict.fromkeys(name for _, fields in saved for name in fields):
        values = [fields[name] for _, fields in saved if name in fields]
        if not isinstance(values[0], StoredTensor):
            state[name] = max(values, key=float) if name == "step" else values[0]
            odd = [
                key
                for key, (stretch, fields) in zip(keys, saved, strict=True)
                if fields.get(name) != state[name] and id(stretch.parameter) not in pairing.skipped
            ]
            if odd:
                plan.unfit.append(
                    f"{shown(path)}: ZeRO keeps one {name!r} for a whole group, and that of {some_of(odd, 3)} differs"
                )
            continue
        flat = current.get(name)
        if not isinstance(flat, torch.Tensor) or flat.shape != master.tensor.shape:
            in_fp32 = getattr(master.stepped_by, "fp32_optimizer_states", False)
            flat = torch.zeros_like(master.tensor, dtype=torch.float32 if in_fp32 else None, requires_grad=False)
        state[name] = flat
        for key, (stretch, fields) in zip(keys, saved, strict=True):
            held = hold_stretch(flat, stretch, master.sharded)
            if name in fields:
                plan.read_into(
                    held, fields[name], (*path, "state", key, name), plan.may_resize(stretch.parameter), clear=True
                )
            else:
                plan.to_clear += held.data

    def install() -> None:
        if "step" in state:
            step = step_for(master.stepped_by, group, master.tensor, state["step"])
            state["step"] = in_place_of(current.get("step"), step.clone()) if isinstance(step, torch.Tensor) else step
        master.stepped_by.state.pop(master.tensor, None)
        if state:
            master.stepped_by.state[master.tensor] = state

    plan.steps.append(install)
