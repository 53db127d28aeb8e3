"""Real training with Lightning's Trainer and ModelCheckpoint."""

import contextlib
import dataclasses
import inspect
from pathlib import Path

import pytest
import torch
from support.files import names
from support.ranks import on_ranks
from support.trees import assert_same, frozen

import shardckpt

lightning = pytest.importorskip("lightning.pytorch")
from lightning.pytorch.plugins.environments import TorchElasticEnvironment  # noqa: E402

from shardckpt.integrations.lightning import CheckpointIO  # noqa: E402

pytestmark = pytest.mark.oldest
DATA = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))


class Model(lightning.LightningModule):
    def __init__(self, rate=0.01, config=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 1))

    def training_step(self, batch):
        self.log("score", -abs(self.current_epoch - 1.2))
        return (self.layers(batch) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(folder, epochs, resume=None, ours=True, save_last=True, devices=1, config=None):
    model = Model(config=config)
    keeper = lightning.callbacks.ModelCheckpoint(
        folder, "{epoch}", "score", save_last=save_last, save_top_k=2, mode="max"
    )
    plugins = [CheckpointIO()] * ours + [TorchElasticEnvironment()] * (devices > 1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=epochs, callbacks=[keeper], plugins=plugins, accelerator="cpu", devices=devices, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(DATA, 4), ckpt_path=resume)
    return frozen(model)


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("began_with_ours", [True, False])
def test_resuming_and_top_k_equal_the_stock_run(tmp_path, run, save_last, began_with_ours):
    unbroken = fit(tmp_path / "stock", 4, ours=False, save_last=save_last)
    fit(run, 2, ours=began_with_ours, save_last=save_last)
    assert_same(fit(run, 4, "last", save_last=save_last), unbroken)
    assert names(run) == names(tmp_path / "stock") == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    assert len(shardckpt.checkpoints(run / "last.ckpt")) == 1


def test_last_shares_its_shards_with_the_top_checkpoint(run):
    fit(run, 1)
    assert {file.stat().st_nlink for file in run.glob("last.ckpt/*/*.safetensors")} == {2}


def test_saving_over_a_link_leaves_what_it_pointed_to(run):
    first = fit(run, 2, save_last="link")
    fit(run, 3, run / "last.ckpt")
    assert_same(shardckpt.read(run / "epoch=1.ckpt")["state_dict"], first)


def test_a_converted_checkpoint_opens_with_load_from_checkpoint(run, tmp_path):
    omegaconf = pytest.importorskip("omegaconf")
    weights = fit(run, 1, config=omegaconf.OmegaConf.create({"sizes": [1, 2]}))
    shardckpt.convert(run / "last.ckpt", tmp_path / "plain.ckpt")
    model = Model.load_from_checkpoint(tmp_path / "plain.ckpt")
    assert_same(frozen(model), weights)
    assert model.hparams.config == {"sizes": [1, 2]}


def test_a_stock_file_converts_with_its_step(run, tmp_path):
    weights = fit(run, 2, ours=False)
    assert shardckpt.convert(run / "last.ckpt", tmp_path / "converted").step == 8
    assert_same(shardckpt.read(tmp_path / "converted")["state_dict"], weights)


@pytest.mark.slow
def test_ddp_saves_from_rank_0_alone(tmp_path, run):
    unbroken = on_ranks(2, fit, tmp_path / "stock", 3, None, False, True, 2)[0]
    on_ranks(2, fit, run, 2, None, True, True, 2)
    assert_same(on_ranks(2, fit, run, 3, run / "last.ckpt", True, True, 2)[0], unbroken)


def test_an_unfinished_save_does_not_take_the_name(run):
    plugin = CheckpointIO()
    with pytest.raises(ZeroDivisionError):
        plugin.save_checkpoint({"t": torch.ones(2)}, run / "hpc_ckpt_1.ckpt", {"progress": lambda *_: 1 / 0})
    assert not list(run.glob("*ckpt*"))
    plugin.save_checkpoint({"t": torch.ones(2)}, run / "hpc_ckpt_1.ckpt")
    assert names(run) == ["hpc_ckpt_1.ckpt"]


def test_a_logger_that_would_upload_nothing_is_refused_once_the_checkpoint_is_safe(run):
    class Uploading(lightning.loggers.CSVLogger):
        _log_model: str  # as in WandbLogger and MLFlowLogger

    for log_model in (False, "all"):
        logger = Uploading(run)
        logger._log_model = log_model
        trainer = lightning.Trainer(max_epochs=2, logger=logger, plugins=[CheckpointIO()], accelerator="cpu")
        refusal = pytest.raises(shardckpt.UsageError, match="Uploading uploads only checkpoints that are files")
        with refusal if log_model else contextlib.nullcontext():
            trainer.fit(Model(), torch.utils.data.DataLoader(DATA, 8))
        assert shardckpt.verify(*Path(trainer.checkpoint_callback.dirpath).glob("*.ckpt")).ok
    for real in (lightning.loggers.WandbLogger, lightning.loggers.MLFlowLogger):
        assert "self._log_model = log_model" in inspect.getsource(real)


class ModelWithData(Model):
    def __init__(self, rate: float = 0.01):
        super().__init__(rate)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(DATA, 8)


def test_lightning_cli_takes_the_hyperparameters_as_from_its_own_file(run, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    def fit_by_cli(ours, *arguments):
        defaults = {"plugins": [CheckpointIO()] * ours, "logger": False, "accelerator": "cpu", "max_epochs": 1}
        defaults["default_root_dir"] = str(run / str(ours))
        return LightningCLI(
            ModelWithData, trainer_defaults=defaults, save_config_callback=None, args=["fit", *arguments]
        )

    monkeypatch.setattr("sys.argv", ["train.py"])
    rates = {}
    for ours in (False, True):
        path = fit_by_cli(ours, "--model.rate=0.5").trainer.checkpoint_callback.best_model_path
        rates[ours] = fit_by_cli(ours, "--ckpt_path", path).model.hparams.rate
    assert rates[True] == rates[False] == (0.5 if hasattr(LightningCLI, "_parse_ckpt_path") else 0.01)


@dataclasses.dataclass
class Sizes:
    widths: tuple = (6, 5)


def test_load_from_checkpoint_opens_the_folder(run, tmp_path):
    omegaconf = pytest.importorskip("omegaconf")
    for at, config in enumerate((Sizes((1, 2)), omegaconf.OmegaConf.create({"sizes": [1, 2]}))):
        weights = fit(run / str(at), 1, config=config)
        model = Model.load_from_checkpoint(run / f"{at}/last.ckpt", map_location="cpu", rate=0.3)
        assert_same(frozen(model), weights)
        assert (type(model.hparams.config), model.hparams.config, model.hparams.rate) == (type(config), config, 0.3)
    with pytest.raises(shardckpt.UnsupportedError, match="hyper_parameters.config was a module or another object"):
        shardckpt.convert(run / "0/last.ckpt", tmp_path / "plain.ckpt")
    fit(tmp_path / "stock", 1, ours=False)
    assert Model.load_from_checkpoint(tmp_path / "stock/last.ckpt").hparams.rate == 0.01


def test_load_from_checkpoint_asks_for_what_it_cannot_rebuild(run, monkeypatch):
    for at, config in enumerate((torch.nn.Linear(1, 1), Sizes())):
        fit(run / str(at), 1, config=config)
    monkeypatch.delitem(globals(), "Sizes")
    for at in range(2):
        with pytest.raises(shardckpt.MismatchError, match="Pass config= to load_from_checkpoint"):
            Model.load_from_checkpoint(run / f"{at}/last.ckpt")
        assert Model.load_from_checkpoint(run / f"{at}/last.ckpt", config=7).hparams.config == 7
