"""Decides which tensors `trainable_only=True` leaves out."""

from shardckpt.format.trees import lookup
from shardckpt.format.values import Path
from shardckpt.host.tensors import Held, Pace
from shardckpt.state.capture import Capture
from shardckpt.state.optimizers.usual import UsualOptimizer


def frozen_base(capture: Capture) -> dict[Path, Held]:
    """Frozen parameters, less those that no published model can supply.

    Kept: modules with nothing trainable (a moving average), inactive adapters, resized embeddings, and
    parameters that have optimizer state, since they were trained before they were frozen.
    """
    target = capture.target
    optimizers = [each.optimizer for each in target.optimizers.values() if isinstance(each, UsualOptimizer)]
    trained = {id(parameter) for optimizer in optimizers for parameter in optimizer.state}
    base = {}
    for path, view in target.modules.items():
        keepers = [found for each in target.frameworks if (found := each.frozen_to_keep(view.module, view.plain_name))]
        if not keepers and not any(tensor.requires_grad for tensor in view.tensors.values()):
            continue
        for name, held in lookup(capture.tree, path).items():
            if not isinstance(held, Held) or held.form.pace is not Pace.FROZEN or held.form.holders.are_unrelated:
                continue
            if id(view.tensors[name]) not in trained and not any(keeps(name) for keeps in keepers):
                base[(*path, name)] = held
    return base
