"""The step that calls load_state_dict, and notes what the module has made of its state."""

import inspect
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import nn

from shardckpt.format.trees import ABSENT
from shardckpt.host.casts import may_change_values
from shardckpt.host.tensors import as_bits
from shardckpt.loading.fill.modules.names import SavedModule
from shardckpt.loading.match.walk import Value
from shardckpt.loading.plan.casts import cast_problem
from shardckpt.loading.plan.findings import Findings
from shardckpt.state import pytorch
from shardckpt.state.module_view import ModuleView
from shardckpt.state.tensors import subclasses
from shardckpt.state.tensors.kinds import is_plain_dense
from shardckpt.text import shown


def give_state(findings: Findings, saved: SavedModule, staged: dict[str, Value], as_they_are: list[str]) -> None:
    """`as_they_are` names the entries that are filled already, or are not to be loaded."""
    view = saved.view
    # A hook would change what it is given, so it is not given what has to stay.
    withheld = {name for name in as_they_are if name in saved.transforming}
    state = _present_entries(view, [name for name in as_they_are if name not in withheld])
    given = {name: value() for name, value in staged.items()}
    state.update((view.key_for(name), value) for name, value in given.items())
    pytorch.set_module_versions(state, saved.versions())

    missing_keys, unexpected_keys = _incompatible_keys(view.module, state)
    missing = [name for name in map(view.plain_name, missing_keys) if name not in withheld]
    unexpected = list(map(view.plain_name, unexpected_keys))
    _note_missing(findings, saved, missing)
    _check_casts(findings, saved, given)
    findings.note_unexpected(saved.path, _refused(view, unexpected, given))


def _present_entries(view: ModuleView, names: list[str]) -> dict[str, Any]:
    """As a state dict, whose load changes nothing."""
    state: dict[str, Any] = OrderedDict()
    for name in names:
        if name in view.keys:
            key, live = view.keys[name], view.live(name)
            state[key] = view.state_dict[key] if live is None else live
    return state


def _incompatible_keys(module: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Loads the state. An override of load_state_dict may take no `strict`, and may return nothing."""
    seen: list[Any] = []
    parameters = inspect.signature(module.load_state_dict).parameters
    takes_strict = "strict" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    with module.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys)):
        result = module.load_state_dict(state, strict=False) if takes_strict else module.load_state_dict(state)
    keys = result if hasattr(result, "missing_keys") else next(reversed(seen), None)
    return getattr(keys, "missing_keys", []), getattr(keys, "unexpected_keys", [])


def _note_missing(findings: Findings, saved: SavedModule, missing: list[str]) -> None:
    for name in missing:
        if name in saved.adapting:  # the plan has judged the others
            findings.missing((*saved.path, name))
    if saved.view.keys and saved.view.keys.keys() <= set(missing):
        findings.problems.append(saved.nothing_matches())


def _check_casts(findings: Findings, saved: SavedModule, given: dict[str, Any]) -> None:
    """A hook may convert a value as it should. One that has only been cast must have survived that."""
    for name, value in given.items():
        live = saved.view.tensors.get(name)
        if live is None or not all(map(_is_plain, (live, value))) or not may_change_values(value.dtype, live.dtype):
            continue
        was_only_cast = live.shape == value.shape and torch.equal(*as_bits(live.detach(), value.to(live)))
        if was_only_cast and (problem := cast_problem(shown((*saved.path, name)), value, live.dtype)):
            findings.problems.append(problem)


def _refused(view: ModuleView, unexpected: list[str], given: dict[str, Any]) -> list[str]:
    """Some layers write entries that they cannot load, which does no harm where they have those values already."""
    now = view.module.state_dict() if unexpected else {}
    return [name for name in unexpected if not _is_same(now.get(view.key_for(name)), given.get(name, ABSENT))]


def _is_plain(value: Any) -> bool:
    return type(value) in subclasses.PLAIN_TYPES and is_plain_dense(value) and not value.is_meta


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())
    return type(a) is type(b) and not isinstance(a, dict | list | tuple | np.ndarray) and a == b
