"""The hooks of save_state and load_state. They take a folder, so the checkpoint holds the files that they write."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path as FilePath
from typing import Any

import torch

from shardckpt.checkpoint.view import Withheld
from shardckpt.errors import MismatchError
from shardckpt.format.beside import stays_inside
from shardckpt.format.trees import ABSENT, lookup, replaced
from shardckpt.format.values import Path, Tree
from shardckpt.host.tensors import CPU
from shardckpt.loading.match.walk import Planned
from shardckpt.loading.mismatches import TOUCHED
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.undo import Risk
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.text import shown

HOOKS = "accelerator_hooks"
_SAVING_BY_THEMSELVES = ("FSDP", "DEEPSPEED")  # under which the hooks are given no weights to save, or models to load

Files = dict[str, torch.Tensor]  # the bytes of each, by its path in the folder


def has_hooks(accelerator: Any) -> bool:
    return bool(accelerator._save_model_state_pre_hook or accelerator._load_model_state_pre_hook)


@dataclass(eq=False)
class StateHooks:
    """A hook may take a model off its list, to save it by itself. It is saved and loaded whole all the same."""

    accelerator: Any

    @property
    def _models(self) -> list[Any]:
        return [] if self.accelerator.distributed_type in _SAVING_BY_THEMSELVES else list(self.accelerator._models)

    def state_dict(self) -> Files:
        accelerator = self.accelerator
        weights = [accelerator.get_state_dict(model, unwrap=False) for model in self._models]
        with tempfile.TemporaryDirectory() as folder:
            for hook in accelerator._save_model_state_pre_hook.values():
                hook(accelerator._models, weights, folder)
            files = sorted(filter(FilePath.is_file, FilePath(folder).rglob("*")))
            return {file.relative_to(folder).as_posix(): _mapped(file) for file in files}

    def load_state_dict(self, files: Files) -> None:
        models = self._models
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                file = FilePath(folder, name)
                file.parent.mkdir(parents=True, exist_ok=True)
                data.numpy().tofile(file)
            for hook in self.accelerator._load_model_state_pre_hook.values():
                hook(models, folder)


def _mapped(file: FilePath) -> torch.Tensor:
    """It outlives the file's name, and takes no memory."""
    size = file.stat().st_size
    return torch.from_file(str(file), size=size, dtype=torch.uint8) if size else torch.empty(0, dtype=torch.uint8)


def with_hooks_planned(plan: LoadPlan, saved: Tree) -> Tree:
    """Every rank gets the files of all, as from a shared folder. The hooks run last, so what they load stays."""
    for path, hooks in _hooks_in(plan):
        if plan.findings.is_skipped(path) or not isinstance(parent := lookup(saved, path[:-1]), dict):
            continue
        if hooks.accelerator._load_model_state_pre_hook:
            _plan_hooks(plan, hooks, parent.get(HOOKS, {}), path)
        parent = {**parent, HOOKS: Planned(lambda hooks=hooks: hooks)}  # type: ignore[misc]
        saved = replaced(saved, {path[:-1]: parent}) if len(path) > 1 else parent
    return saved


def _hooks_in(plan: LoadPlan) -> Iterator[tuple[Path, StateHooks]]:
    for place in {model[:-1] for model in plan.target.bundle_places}:
        if isinstance(hooks := (plan.target.entries(ABSENT, place) or {}).get(HOOKS), StateHooks):
            yield (*place, HOOKS), hooks


def _plan_hooks(plan: LoadPlan, hooks: StateHooks, saved: Tree, path: Path) -> None:
    files = {}
    for name, stored in saved.items() if isinstance(saved, dict) else [("", saved)]:
        if type(stored) is Withheld:
            plan.findings.refuse(stored, (*path, name))
        elif (
            isinstance(stored, StoredTensor)
            and stored.dtype == "uint8"
            and isinstance(name, str)
            and stays_inside(name)
        ):
            files[name] = plan.reads.new_tensor(stored, CPU)
        else:
            plan.findings.problems.append(f"{shown((*path, name))}: it is no file that a hook wrote")
    plan.exposure.modules.update(plan.target.modules)
    plan.exposure.raise_to(Risk.SOME)
    plan.last_steps.append(partial(_run_hooks, hooks, files, _skipped_tensors(plan)))


def _skipped_tensors(plan: LoadPlan) -> list[torch.Tensor]:
    modules = plan.target.modules.items() if plan.options.skip else ()
    named = [((*path, name), tensor) for path, view in modules for name, tensor in view.tensors.items()]
    loaded = {id(tensor) for path, tensor in named if not plan.findings.is_skipped(path)}  # a tied one has two names
    return [tensor for _, tensor in named if id(tensor) not in loaded]


def _run_hooks(hooks: StateHooks, files: Files, skipped: list[torch.Tensor]) -> None:
    """A hook may load a whole model, and knows nothing of skip=."""
    kept = [tensor.clone() for tensor in skipped]
    try:
        hooks.load_state_dict(files)
    except Exception as error:
        raise MismatchError(
            f"A load hook of the Accelerator raised {type(error).__name__}: {error} Whatever the hooks have loaded "
            f"outside the target stays. As for the target: {TOUCHED}"
        ) from error
    for tensor, values in zip(skipped, kept, strict=True):
        tensor.copy_(values)
