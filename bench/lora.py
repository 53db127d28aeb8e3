"""Saving a LoRA model again: the frozen base is hashed and linked, and a part of it is read back."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

import shardckpt
from bench.measure import MIB, Settings, Timings, clear, table, target


def main(settings: Settings) -> None:
    model = get_peft_model(GPT2LMHeadModel(GPT2Config()), LoraConfig(fan_in_fan_out=True)).to(settings.device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    state = {"model": model, "optimizer": torch.optim.AdamW(trainable)}
    timings, folder, written = Timings(), settings.folder / "run", {}
    saves = {"first": False, "repeated": False, "trainable_only=True": True}
    for _ in range(settings.repeats):
        for name, partial in saves.items():
            for parameter in trainable:
                parameter.grad = torch.randn_like(parameter)
            state["optimizer"].step()
            written[name] = timings.time(name, shardckpt.save, state, folder, trainable_only=partial).bytes_written
        clear(folder)
    table(("GPT-2, rank 8", "Save, s", "MiB written"), [(name, timings[name], written[name] / MIB) for name in saves])
    allowed = 1.1 * 3 * sum(parameter.nbytes for parameter in trainable) + MIB
    target("written / (1.1 x trainable state + 1 MiB)", written["repeated"] / allowed, at_most=1)
    target("repeated save / first", timings["repeated"] / timings["first"], at_most=0.7)
