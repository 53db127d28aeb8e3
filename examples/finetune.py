"""Fine-tunes distilgpt2 in a plain loop. Kill it at any moment and start it again: the losses are the same."""

import argparse
import itertools
import logging
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardckpt

MODEL = "distilbert/distilgpt2"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", nargs="?", default="runs/distilgpt2")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--save-every", type=int, default=4)
arguments = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
text = " ".join(" ".join(topics.values()).split()[:400])  # the start of Python's own help
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
data = shardckpt.DataLoader(tokens.unfold(0, 32, 32), batch_size=2, shuffle=True, seed=0)
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)

logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO, force=True)  # a line for each save
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data}
with shardckpt.Checkpointer(state, arguments.run, every=arguments.save_every, until=arguments.steps, keep=1) as run:
    logging.info("starting after step %d", run.start)
    batches = (batch for _ in itertools.count() for batch in data)
    for step, batch in zip(range(run.start + 1, arguments.steps + 1), batches, strict=False):
        loss = model(batch.to(device), labels=batch.to(device)).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        logging.info("step %d loss %r", step, loss.item())
        run.step(step)
