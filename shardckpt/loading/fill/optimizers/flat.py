"""Plans the load of an engine's masters and of the optimizer state that goes with them."""

from typing import Any

import torch

from shardckpt.checkpoint.view import Withheld
from shardckpt.format.boxes import whole
from shardckpt.format.trees import lookup
from shardckpt.format.values import Path
from shardckpt.host.tensors import Request, allocate
from shardckpt.loading.fill.optimizers.families import check_kind
from shardckpt.loading.fill.optimizers.pairing import Pairing, in_place_of
from shardckpt.loading.fill.optimizers.steps import step_for, with_steps_for
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.shards.lazy import fill
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.optimizers.flat import FlatOptimizer
from shardckpt.state.optimizers.flat_state import MASTER
from shardckpt.state.optimizers.masters import Master, Stretch
from shardckpt.text import shown, some_of

_States = dict[int, dict[str, Any]]  # the saved fields of each parameter, by its id


def plan_masters(plan: LoadPlan, optimizer: FlatOptimizer) -> None:
    """Every loaded weight sets its master, or the next step would undo the load. Call it after the modules."""
    for master in optimizer.masters:
        for stretch in master.stretches:
            weight = plan.tensors.source_of(stretch.parameter)
            if weight is not None and not stretch.is_the_weight:
                path = plan.target.parameter_paths[id(stretch.parameter)]
                plan.tensors.read_into(
                    stretch.held_in(master.tensor, master.sharded),
                    plan.tensors.master_of(weight),
                    path,
                    plan.tensors.may_resize(stretch.parameter),
                )


def plan_flat_optimizer(plan: LoadPlan, optimizer: FlatOptimizer, saved: dict[str, Any], path: Path) -> None:
    if optimizer.masters:
        saved = with_steps_for(optimizer.masters[0].stepped_by, saved, is_flat=True)
    pairing = Pairing(plan, optimizer.parameters_by_group(), saved, path)
    states = {id(s.parameter): pairing.state_of(s.parameter) for master in optimizer.masters for s in master.stretches}
    for parameter, fields in states.items():
        for name in [name for name, value in fields.items() if type(value) is Withheld]:
            plan.findings.refuse(fields.pop(name), (*path, "state", pairing.key_of[parameter], name))
    check_kind(plan, optimizer, saved, path)
    if pairing.details.get("masters"):
        for fields in states.values():
            fields.pop(MASTER, None)
    _read_scalars(optimizer, states)
    for master in optimizer.masters:
        _plan_state(plan, master, optimizer.param_groups[master.group], states, pairing, path)
    plan.steps.append(pairing.plan_groups(optimizer.param_groups))
    plan.tensors.overwritten.add(path)


def _read_scalars(optimizer: FlatOptimizer, states: _States) -> None:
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
    plan: LoadPlan, master: Master, group: dict[str, Any], states: _States, pairing: Pairing, path: Path
) -> None:
    saved = [states[id(stretch.parameter)] for stretch in master.stretches]
    state: dict[str, Any] = {}
    for name in dict.fromkeys((*(name for fields in saved for name in fields), *master.own_layouts)):
        values = [fields[name] for fields in saved if name in fields]
        if values and not isinstance(values[0], StoredTensor):
            state[name] = max(values, key=float) if name == "step" else values[0]
            _check_agreement(plan, master, name, state[name], states, pairing, path)
        else:
            state[name] = _plan_flat_tensor(plan, master, name, states, pairing, path)

    def install() -> None:
        if "step" in state:
            step = step_for(master.stepped_by, group, master.tensor, state["step"])
            current = master.state().get("step")
            state["step"] = in_place_of(current, step.clone()) if isinstance(step, torch.Tensor) else step
        master.set_state(state)

    plan.steps.append(install)


def _check_agreement(
    plan: LoadPlan, master: Master, name: str, value: Any, states: _States, pairing: Pairing, path: Path
) -> None:
    odd = [
        _key_of(pairing, stretch)
        for stretch in master.stretches
        if states[id(stretch.parameter)].get(name) != value and id(stretch.parameter) not in pairing.skipped
    ]
    if odd:
        plan.findings.unfit.append(
            f"{shown(path)}: ZeRO keeps one {name!r} for a whole group, and that of {some_of(odd, 3)} differs"
        )


def _plan_flat_tensor(
    plan: LoadPlan, master: Master, name: str, states: _States, pairing: Pairing, path: Path
) -> torch.Tensor:
    """Each parameter's field of that name is read into its stretch. A parameter that has none gets zeros."""
    flat = master.room_for(name)
    for stretch in master.layout_of(name).stretches:
        held = stretch.held_in(flat, master.sharded)
        fields = states[id(stretch.parameter)]
        if name in fields:
            at = (*path, "state", _key_of(pairing, stretch), name)
            plan.tensors.read_into(held, fields[name], at, plan.tensors.may_resize(stretch.parameter), clear=True)
        else:
            plan.reads.to_clear += held.data
    return flat


def _key_of(pairing: Pairing, stretch: Stretch) -> str | int:
    return pairing.key_of.get(id(stretch.parameter), "a new parameter")
