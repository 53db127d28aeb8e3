"""compress=True on GPT-2's published weights, and on moments from a few steps of training them."""

import torch
from transformers import AutoModelForCausalLM

import shardckpt
from bench.measure import Settings, Timings, clear, interleaved, make_cold, table, target


def main(settings: Settings) -> None:
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 1e-5), torch.randint(50257, (3, 1, 64))
    for batch in tokens:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    states = {
        "bf16 weights": {name: tensor.bfloat16() for name, tensor in weights.items()},
        "fp32 weights": weights,
        "fp32 moments": {"optimizer": optimizer},
    }
    timings, folder, sizes = Timings(), settings.folder / "checkpoint", {}
    for name, state in states.items():
        for on in interleaved((False, True), settings.repeats):
            sizes[name, on] = timings.time(
                (name, on, "save"), shardckpt.save, state, folder, step=1, compress=on
            ).bytes_written
            make_cold(folder)
            timings.time((name, on, "load"), shardckpt.resume, state, folder)
            clear(folder)
    rows = [
        (
            name,
            f"{sizes[name, True] / sizes[name, False]:.3f}",
            sizes[name, False] / timings[(name, True, "save"), "cpu"] / 1e9,
            *(timings[name, on, action] for action in ("save", "load") for on in (False, True)),
        )
        for name in states
    ]
    table(("", "Size", "GB/s a core", "Save, s", "compressed", "Cold load, s", "compressed"), rows)
    for name in states:
        target(f"size of {name}", sizes[name, True] / sizes[name, False], at_most=0.70 if "bf16" in name else 0.86)
