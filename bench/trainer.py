"""How long the Hugging Face Trainer's loop stands still for each checkpoint of GPT-2 + AdamW."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.measure import Settings, clear, table, target
from shardckpt.integrations.transformers import Trainer
from shardckpt.storage.location import locate

SAVE_STEPS = 4


class _Pauses(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


class _Synced(transformers.Trainer):
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        for path in (*folder.iterdir(), folder):
            locate(path).sync()


def main(settings: Settings) -> None:
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50257, (64, 32))]
    trainers: dict[str, tuple[Any, dict[str, Any]]] = {
        "stock, with fsync": (_Synced, {}),
        "shardckpt": (Trainer, {}),
        "shardckpt, export=False": (Trainer, {"export": False}),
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
    stock, ours, _, background = blocked.values()
    target("blocked / stock", ours / stock, at_most=1)
    target("blocked with async_save / stock", background / stock, at_most=0.15)
