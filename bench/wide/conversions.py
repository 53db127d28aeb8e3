"""convert, diff and average, beside the few lines that do the same in memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

import shardckpt
from bench.measure import make_durable
from bench.wide.rows import Input, Row, safetensors_save, torch_save


def rows(given: Input) -> Iterator[Row]:
    yield from _between_files(given)
    yield from _of_a_pretrained_model(given)


def _largest_gaps(first: Path, second: Path) -> dict[str, float]:
    a, b = load_file(first), load_file(second)
    return {name: (a[name] - b[name]).abs().max().item() for name in a}


def _between_files(given: Input) -> Iterator[Row]:
    run, file, pt, other = given.run(), given.safetensors(), given.pt(), given.safetensors(1)
    out, fresh, limit = given.out, given.empty_out, given.if_large

    subtracting = "safetensors, subtract", partial(_largest_gaps, file, other)
    yield Row("diff", partial(shardckpt.diff, run, given.run(1)), *subtracting, target=limit(1.5))
    yield Row("diff of files", partial(shardckpt.diff, file, other), *subtracting, target=limit(1.5))
    yield Row("diff of equal runs", partial(shardckpt.diff, run, given.run(0, "twin")), *subtracting, target=limit(1))

    def mean() -> None:
        a, b = load_file(file), load_file(other)
        safetensors_save({name: (a[name] + b[name]) / 2 for name in a}, out / "mean.safetensors")

    average = partial(shardckpt.average, [run, given.run(1)], out / "mean.safetensors")
    yield Row("average", average, "safetensors, add", mean, fresh)

    def from_pt() -> None:
        safetensors_save(torch.load(pt, mmap=True), out / "model.safetensors")

    def to_pt() -> None:
        torch_save(load_file(file), out / "model.pt")

    def to_bf16() -> None:
        safetensors_save({name: x.bfloat16() for name, x in load_file(file).items()}, out / "model.safetensors")

    conversions = {
        "pt to safetensors": (partial(shardckpt.convert, pt, out / "model.safetensors"), from_pt),
        "pt to a run": (partial(shardckpt.convert, pt, out / "run"), from_pt),
        "a run to pt": (partial(shardckpt.convert, run, out / "model.pt"), to_pt),
        "a run to bf16": (partial(shardckpt.convert, run, out / "model.safetensors", dtype="bf16"), to_bf16),
    }
    for name, (ours, peer) in conversions.items():
        yield Row(f"convert {name}", ours, "load, save, fsync", peer, fresh)


def llama(gigabytes: float) -> transformers.LlamaForCausalLM:
    layers = max(1, round(13 * gigabytes**0.5))
    width = max(8, int((gigabytes * 1e9 / 4 / 15 / layers) ** 0.5) // 8 * 8)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": layers * width}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=4, **sizes)
    )


def _of_a_pretrained_model(given: Input) -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    model, out = llama(given.gigabytes), given.out / "model"
    base = given.saved("base", model.save_pretrained)
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapter = given.saved("adapter", peft.get_peft_model(model, settings).save_pretrained)
    opened = partial(transformers.AutoModelForCausalLM.from_pretrained, base)

    def cast() -> None:
        opened(dtype=torch.bfloat16).save_pretrained(out)
        make_durable(out)

    def merge() -> None:
        peft.PeftModel.from_pretrained(opened(), adapter).merge_and_unload().save_pretrained(out)
        make_durable(out)

    to_hf = partial(shardckpt.convert, dst=out, to="hf")
    yield Row(
        "convert --to hf --dtype", partial(to_hf, base, dtype="bf16"), "transformers, fsync", cast, given.empty_out
    )
    merging = partial(to_hf, adapter, merge_lora=True, base=base)
    yield Row("convert --merge-lora", merging, "PEFT, fsync", merge, given.empty_out)
