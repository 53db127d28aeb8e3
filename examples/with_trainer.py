"""The Hugging Face Trainer: only the import differs. Run it again to resume."""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from shardckpt.integrations.transformers import Trainer

output = Path("runs/trainer")
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2))
data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 8))]
arguments = TrainingArguments(str(output), max_steps=20, save_steps=5, save_total_limit=2)

trainer = Trainer(model, arguments, train_dataset=data, async_save=True)
trainer.train(resume_from_checkpoint=any(output.glob("checkpoint-*")))
trainer.save_model(str(output / "final"))
