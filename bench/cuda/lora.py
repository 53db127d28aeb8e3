"""Saving a LoRA model with a large frozen base again, beside safetensors writing the adapters alone."""

from functools import partial

import safetensors.torch

import shardckpt
from bench.cuda import llama
from bench.measure import MIB, Settings, Timings, clear, make_durable, table, target

ALONE = "safetensors, the adapters alone"


def main(settings: Settings) -> None:
    assert settings.size
    model, timings = llama.lora_model(settings.device, settings.size), Timings()
    adapters = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}
    base = sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)
    alone = settings.folder / "adapters"

    def ours(run: str, trainable_only: bool) -> int:
        return shardckpt.save({"model": model}, settings.folder / run, trainable_only=trainable_only).bytes_written

    def theirs() -> int:
        alone.mkdir()
        safetensors.torch.save_file(adapters, file := alone / "adapters.safetensors")
        make_durable(alone)
        return file.stat().st_size

    whole = partial(ours, "whole", False)
    written = {"first save": timings.time("first save", whole)}
    saves = {"repeated save": whole, "trainable_only=True": partial(ours, "part", True), ALONE: theirs}
    # They do not alternate, since a real run repeats one kind of save.
    for name, save in saves.items():
        for _ in range(1 + settings.repeats):
            for tensor in adapters.values():
                tensor.normal_()
            written[name] = timings.time(name, save)
            clear(alone)
        del timings.samples[name][0]  # the warm-up
    rows = [(name, timings[name], size / MIB) for name, size in written.items()]
    table((f"LoRA on a frozen base of {base / 1e9:.2f} GB", "Save, s", "MiB written"), rows)
    target("repeated LoRA save / the adapters alone", timings["repeated save"] / timings[ALONE], at_most=2)
