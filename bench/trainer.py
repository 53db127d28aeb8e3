"""How long the Hugging Face Trainer's loop stands still for each checkpoint of GPT-2 + AdamW."""

import statistics
import time
from typing import Any

import torch
import transformers

from bench.measure import Settings, clear, table, target
from shardckpt.integrations.transformers import Trainer

SAVE_STEPS = 4


class _Pauses(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def main(settings: Settings) -> None:
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50257, (64, 32))]
    trainers: dict[str, tuple[Any, dict[str, Any]]] = {
        "stock (no fsync)": (transformers.Trainer, {}),
        "shardckpt": (Trainer, {}),
        "shardckpt, async_save=True": (Trainer, {"async_save": True}),
    }
    transformers.logging.disable_progress_bar()
    blocked = {}
    for name, (kind, options) in trainers.items():
        arguments = transformers.TrainingArguments(
            str(settings.folder / "out"),
            max_steps=SAVE_STEPS * settings.repeats,
            save_steps=SAVE_STEPS,
            save_total_limit=2,
            per_device_train_batch_size=1,
            use_cpu=settings.device == "cpu",
            disable_tqdm=True,
        )
        model, pauses = transformers.GPT2LMHeadModel(transformers.GPT2Config()), _Pauses()
        trainer = kind(model, arguments, train_dataset=data, callbacks=[pauses], **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        blocked[name] = statistics.median(pauses.seconds)
        clear(settings.folder / "out")
    table(("Trainer", "Blocked per checkpoint, s"), blocked.items())
    stock, _, background = blocked.values()
    target("blocked with async_save / stock", background / stock, at_most=0.5)
