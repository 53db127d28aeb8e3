"""Decides which tensors `trainable_only=True` leaves out."""

from shardckpt.format.trees import lookup
from shardckpt.format.values import Path, Tree
from shardckpt.host.tensors import Held, Pace
from shardckpt.state.capture import Capture
from shardckpt.state.optimizers.usual import UsualOptimizer
from shardckpt.state.target import Target


def frozen_base(capture: Capture) -> dict[Path, Held]:
    """Frozen parameters, less those that no published model can supply.

    Kept: modules with nothing trainable (a moving average), inactive adapters, resized embeddings, and
    parameters that have optimizer state, since they were trained before they were frozen.
    """
    target = capture.target
    trained = _with_optimizer_state(target)
    base = {}
    for path, view in target.modules.items():
        keepers = [found for each in target.frameworks if (found := each.frozen_to_keep(view.module, view.plain_name))]
        if not keepers and not any(tensor.requires_grad for tensor in view.tensors.values()):
            continue
        for name, held in lookup(capture.tree, path).items():
            if not _is_a_frozen_weight(held) or id(view.tensors[name]) in trained:
                continue
            if not any(keeps(name) for keeps in keepers):
                base[(*path, name)] = held
    return base


def _with_optimizer_state(target: Target) -> set[int]:
    """The ids of those parameters."""
    optimizers = [each.optimizer for each in target.optimizers.values() if isinstance(each, UsualOptimizer)]
    return {id(parameter) for optimizer in optimizers for parameter in optimizer.state}


def _is_a_frozen_weight(entry: Tree) -> bool:
    """One of which each rank has its own is no part of a base model."""
    return isinstance(entry, Held) and entry.form.pace is Pace.FROZEN and not entry.form.holders.are_unrelated
