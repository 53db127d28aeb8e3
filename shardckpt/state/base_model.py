"""Decides which tensors `trainable_only=True` leaves out."""

from shardckpt.format.values import Path, lookup
from shardckpt.host.tensors import Held, Pace, Sharing
from shardckpt.state.capture import Capture
from shardckpt.state.frameworks import huggingface


def frozen_base(capture: Capture) -> dict[Path, Held]:
    """Frozen parameters, less those that no published model can supply.

    Kept: modules with nothing trainable (a moving average), inactive adapters, resized embeddings, and
    parameters that have optimizer state, since they were trained before they were frozen.
    """
    optimizers = capture.target.optimizers.values()
    trained = {id(parameter) for optimizer in optimizers for parameter in getattr(optimizer, "state", ())}
    base = {}
    for path, view in capture.target.modules.items():
        adapters = huggingface.adapter_configs(view.module).keys()
        if not adapters and not any(tensor.requires_grad for tensor in view.tensors.values()):
            continue
        resized = {view.plain_name(name) for name in capture.roles[path].details.get("resized", ())}
        for name, held in lookup(capture.tree, path).items():
            if isinstance(held, Held) and held.form.pace is Pace.FROZEN and held.form.sharing is not Sharing.PER_RANK:
                if (
                    id(view.tensors[name]) not in trained
                    and name not in resized
                    and adapters.isdisjoint(name.split("."))
                ):
                    base[(*path, name)] = held
    return base
