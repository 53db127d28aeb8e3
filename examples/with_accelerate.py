"""accelerate: the Accelerator is the target. Run it again to resume."""

import torch
from accelerate import Accelerator

import shardckpt

accelerator = Accelerator()
model = torch.nn.Linear(4, 1)
data = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8, shuffle=True)
model, optimizer, data = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), data)

for epoch in range(shardckpt.resume(accelerator, "runs/accelerate"), 3):
    for batch in data:
        accelerator.backward((model(batch) - 1).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(shardckpt.save(accelerator, "runs/accelerate", step=epoch + 1, keep=2).path)
