"""Real training under each sharded strategy. The right answer is what Lightning's own strategy resumes to."""

import os
from importlib.metadata import version

import pytest
import torch
from support.files import flip, names, shards
from support.ranks import on_ranks
from support.trees import assert_same
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.fsdp import fully_shard

import shardckpt

pytest.importorskip("deepspeed")
lightning = pytest.importorskip("lightning.pytorch")
from lightning.pytorch import strategies  # noqa: E402
from lightning.pytorch.plugins.environments import TorchElasticEnvironment  # noqa: E402

from shardckpt.integrations import lightning_strategies  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
KINDS = ("fsdp", "model parallel", "deepspeed 2", "deepspeed 3")
DATA = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))


class Model(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 6))
        self.losses, self.note = [], None

    def configure_model(self):
        if isinstance(self.trainer.strategy, strategies.ModelParallelStrategy):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = (self.layers(batch) - 1).square().mean()
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = {"by number": {1: torch.ones(2)}, "empty": {}}

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


def strategy_on_cpus(kind, module):
    """Lightning lets only its model-parallel strategy run without a GPU."""

    class FSDP(module.FSDPStrategy):
        def _setup_model(self, model):
            wrapped = torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)
            return super()._setup_model(wrapped)

    class DeepSpeed(module.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)
        setup_environment = strategies.DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    if kind == "fsdp":
        return FSDP(state_dict_type="sharded")
    if kind == "model parallel":
        return module.ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)
    zero = {"stage": int(kind[-1]), "reduce_bucket_size": 1000, "memory_efficient_linear": False}
    return DeepSpeed(
        config={"zero_optimization": zero, "train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
    )


def trainer_for(kind, module, folder, epochs):
    keeper = lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_last=True)
    return lightning.Trainer(
        strategy=strategy_on_cpus(kind, module),
        max_epochs=epochs,
        callbacks=[keeper],
        plugins=[TorchElasticEnvironment()],
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        use_distributed_sampler=False,
        **{"logger": False, "enable_progress_bar": False, "enable_model_summary": False},
    )


def fit(kind, module, folder, epochs, resume=None):
    trainer_for(kind, module, folder, epochs).fit(
        model := Model(), torch.utils.data.DataLoader(DATA, 4), ckpt_path=resume
    )
    return model


def first(kind, folder):
    for name, module in (("stock", strategies), ("ours", lightning_strategies)):
        fit(kind, module, folder / name, 2)
    expected = fit(kind, strategies, folder / "unused", 3, folder / "stock/last.ckpt")
    for name in ("stock", "ours"):
        (folder / name / "last.ckpt/notes.txt").touch()
    for name in ("stock", "ours"):  # so a run can switch midway
        found = fit(kind, lightning_strategies, folder / name, 3, folder / name / "last.ckpt")
        assert found.losses == expected.losses and len(found.losses) == 3
        assert_same(found.note, expected.note)
    return fit(kind, lightning_strategies, folder / "on", 4, folder / "ours/last.ckpt").losses


def second(kind, folder):
    losses = fit(kind, lightning_strategies, folder / "alone", 4, folder / "ours/last.ckpt").losses
    trainer, data = trainer_for(kind, lightning_strategies, folder / "alone", 0), torch.utils.data.DataLoader(DATA, 4)
    trainer.validate(model := Model(), data, ckpt_path=folder / "ours/last.ckpt", verbose=False)
    assert model.losses[0] == pytest.approx(losses[0])
    return losses


def damaged(folder):
    flip(shards(folder / "model parallel/ours/last.ckpt/step-00000009")[0])
    with pytest.raises(CheckpointException, match="is corrupt"):
        fit("model parallel", lightning_strategies, folder, 4, folder / "model parallel/ours/last.ckpt")


def with_every_kind(check, folder):
    losses = [check(kind, folder / kind) for kind in KINDS]
    if check is second:
        damaged(folder)
    return losses


def test_resumes_as_lightning_does_and_on_another_number_of_ranks(tmp_path):
    # By default, today's torch.load refuses DeepSpeed 0.15's own files.
    environment = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if version("deepspeed").startswith("0.15.") else {}
    expected = on_ranks(2, with_every_kind, first, tmp_path, environment=environment)[0]
    for folder in (tmp_path / kind / name for kind in KINDS for name in ("stock", "ours")):
        assert names(folder) == ["epoch=2.ckpt", "last.ckpt"]
        assert names(folder / "last.ckpt") == ["notes.txt", "step-00000009"]
        assert shardckpt.verify(folder / "last.ckpt").ok
        saved = shardckpt.read(folder / "last.ckpt")
        assert saved.get("lightning", saved)["hyper_parameters"] == {"rate": 0.01}
    found = on_ranks(1, with_every_kind, second, tmp_path)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
