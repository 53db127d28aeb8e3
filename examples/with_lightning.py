"""Lightning: one plugin. Run it again to resume."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardckpt.integrations.lightning import CheckpointIO


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


callback = ModelCheckpoint("runs/lightning", save_last=True)
trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False, callbacks=[callback], plugins=[CheckpointIO()])
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8), ckpt_path="last")
