"""Whatever a conversion does not carry over is listed, in the layouts of other libraries too."""

import argparse
import json
import tarfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.language_models import saved_weights, tiny_mixtral
from support.ranks import on_ranks
from support.trees import assert_same, frozen, network, state_dicts, tensors, training_state

import shardckpt
from shardckpt.cli.inspect import describe
from shardckpt.storage.location import locate


def test_accelerates_files_are_all_read(tmp_path, run):
    accelerate = pytest.importorskip("accelerate")
    state = training_state()
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    models, optimizers, schedulers = (
        [frozen(state["model"]), frozen(network(1))],
        [state["optimizer"]],
        [state["scheduler"]],
    )
    accelerate.PartialState(cpu=True)
    accelerate.checkpointing.save_accelerator_state(tmp_path, models, optimizers, schedulers, [], 0, 0)
    assert shardckpt.convert(tmp_path, run).left_out == ()
    more = {"model_1": frozen(network(1)), "accelerator": {"step": 0, "loaders": []}}
    assert_same(shardckpt.read(run), {**state_dicts(state), **more})


def test_megatrons_common_file_is_read_and_its_moments_are_no_weights(tmp_path, run):
    folder, weights = tmp_path / "iter_0000007", tensors(0, elements=4)
    dcp.save({**weights, "optimizer.state.exp_avg.t0": torch.ones(4)}, checkpoint_id=folder, no_dist=True)
    torch.save({"iteration": 7, "args": argparse.Namespace(lr=1)}, folder / "common.pt")
    (folder / "metadata.json").write_text("{}")
    assert describe(locate(folder), None)["step"] == 7
    result = shardckpt.convert(folder, run)
    assert (result.step, result.left_out) == (7, ("metadata.json",))
    assert shardckpt.read(run)["common"]["args"].state == {"lr": 1}
    result = shardckpt.convert(folder, tmp_path / "weights.safetensors")
    assert result.left_out == ("metadata.json", "optimizer.state.exp_avg.t0", "common")
    assert_same(load_file(tmp_path / "weights.safetensors"), weights)


def test_a_diffusers_folder_keeps_its_file_name(tmp_path, run):
    (folder := tmp_path / "unet").mkdir()
    save_file(tensors(0, elements=4), folder / "diffusion_pytorch_model.safetensors")
    save_file(tensors(1, elements=4), folder / "diffusion_pytorch_model.fp16.safetensors")
    (folder / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel", "_diffusers_version": "0.43.0"}))
    assert shardckpt.convert(folder, run).left_out == ("diffusion_pytorch_model.fp16.safetensors",)
    assert shardckpt.convert(run, tmp_path / "out.pt").left_out == ("the model's config",)
    shardckpt.convert(run, tmp_path / "out", to="hf")
    assert_same(load_file(tmp_path / "out/diffusion_pytorch_model.safetensors"), tensors(0, elements=4))
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads((folder / "config.json").read_text())


def save_as_verl_and_as_a_run(root):
    model, rank = tiny_mixtral(), dist.get_rank()
    model.config.save_pretrained(root / "actor/huggingface")
    torch.distributed.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (3,)))
    torch.save(model.state_dict(), root / f"actor/model_world_size_3_rank_{rank}.pt")
    torch.save({}, root / f"actor/optim_world_size_3_rank_{rank}.pt")
    shardckpt.save({"w": torch.ones(2), "seen": rank}, root / "ranks")
    layer = torch.nn.parallel.DistributedDataParallel(frozen_linear(0).requires_grad_())
    shardckpt.save(layer, root / "drifted")
    layer.module.weight.data.fill_(rank)
    shardckpt.save(layer, root / "drifted", metrics={"loss": 1})


@pytest.mark.slow
def test_files_and_values_of_single_ranks(tmp_path, run, caplog):
    pytest.importorskip("transformers")
    on_ranks(3, save_as_verl_and_as_a_run, tmp_path)
    assert shardckpt.convert(tmp_path / "ranks", run).left_out == ()
    result = shardckpt.convert(tmp_path / "ranks", tmp_path / "ranks.pt")
    assert result.left_out == ("which rank gets which seen", "each rank's random generators")
    drifted, dropped = tmp_path / "drifted", ("the other ranks' copies of model.weight", "the metrics")
    assert shardckpt.convert(drifted, tmp_path / "drifted.safetensors").left_out == dropped
    assert shardckpt.average([drifted, drifted], tmp_path / "mean").left_out == dropped

    actor = tmp_path / "actor"
    assert describe(locate(actor), None)["tensors"] == len(frozen(tiny_mixtral())) and shardckpt.verify(actor).ok
    result = shardckpt.convert(actor, tmp_path / "out", to="hf")
    assert result.left_out == tuple(f"optim_world_size_3_rank_{rank}.pt" for rank in range(3))
    tiny_mixtral().save_pretrained(tmp_path / "stock")
    assert_same(saved_weights(tmp_path / "out"), saved_weights(tmp_path / "stock"))
    shardckpt.convert(actor / "model_world_size_3_rank_0.pt", tmp_path / "lone")
    assert "only one rank's part" in caplog.text and "Pass the folder" in caplog.text
    (actor / "model_world_size_3_rank_1.pt").unlink()
    with pytest.raises(shardckpt.DamagedError, match="lacks model_world_size_3_rank_1.pt"):
        shardckpt.convert(actor, tmp_path / "never")


def test_a_headers_metadata_is_kept_or_listed(tmp_path, run):
    metadata = {"format": "pt", "lora_adapter_metadata": '{"lora_alpha": 32}', "title": "é"}
    save_file(tensors(0, elements=4), tmp_path / "in.safetensors", metadata)
    shardckpt.convert(tmp_path / "in.safetensors", run)
    assert not shardckpt.convert(run, tmp_path / "out.safetensors", dtype="bf16").left_out
    assert safe_open(tmp_path / "out.safetensors", "pt").metadata() == metadata
    assert shardckpt.convert(run, tmp_path / "out.pt").left_out == ("the safetensors header's metadata",)


def frozen_linear(seed):
    torch.manual_seed(seed)
    (model := torch.nn.Linear(4, 4)).weight.requires_grad_(False)
    return model


def test_a_run_keeps_base_digests_and_generators_and_a_file_lists_them(tmp_path, run):
    shardckpt.save(frozen_linear(0), run, step=1, trainable_only=True, metrics={"loss": 1})
    following = torch.rand(3)
    assert not shardckpt.convert(run, tmp_path / "packed", compress=True).left_out
    shardckpt.resume(frozen_linear(0), tmp_path / "packed")
    shardckpt.average([run, run], tmp_path / "mean")
    assert_same(torch.rand(3), following)
    for name in ("packed", "mean"):
        with pytest.raises(shardckpt.MismatchError, match="wrong base"):
            shardckpt.load(frozen_linear(1), tmp_path / name)
    left_out = shardckpt.convert(run, tmp_path / "out.pth.tar").left_out
    assert left_out == ("the random generators", "the metrics", "the base model's digests")
    assert list(torch.load(tmp_path / "out.pth.tar")["model"]) == ["bias"]


@pytest.mark.filterwarnings("ignore")
def test_a_state_dict_keeps_quantized_weights(tmp_path, run):
    saved, target = (torch.ao.quantization.quantize_dynamic(network(seed).eval()) for seed in (0, 1))
    shardckpt.save(saved, run)
    assert not shardckpt.convert(run, tmp_path / "out.pt", to="state-dict").left_out
    target.load_state_dict(torch.load(tmp_path / "out.pt"))
    assert_same(target(torch.ones(2, 6)), saved(torch.ones(2, 6)))


def test_the_weights_of_a_pickled_model_are_exported(tmp_path):
    torch.save(network(), tmp_path / "whole.pt")
    shardckpt.convert(tmp_path / "whole.pt", tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), dict(frozen(network())))


def test_a_module_among_lightnings_hyperparameters_is_not_passed_off_as_one(tmp_path, run):
    tree = {"state_dict": frozen(network()), "pytorch-lightning_version": "2.6"}
    shardckpt.save({**tree, "hyper_parameters": {"loss": torch.nn.MSELoss()}}, run)
    with pytest.raises(shardckpt.UnsupportedError, match="hyper_parameters.loss was a module.*--only"):
        shardckpt.convert(run, tmp_path / "out.ckpt")
    shardckpt.convert(run, tmp_path / "out.ckpt", only=list(tree))
    assert_same(torch.load(tmp_path / "out.ckpt"), tree)


def test_a_tar_archive_is_named(tmp_path, run):
    torch.save({}, tmp_path / "pickle")
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.add(tmp_path / "pickle", "pickle")
    with pytest.raises(shardckpt.UnsupportedError, match="a tar archive. Unpack it"):
        shardckpt.convert(tmp_path / "old.pth", run)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5), (40, 50)])
def test_diff_compares_the_elements_of_arrays(tmp_path, shape):
    for name, value in (("a", 0), ("b", 0.5)):
        shardckpt.save(
            {"x": np.full(shape, value, "f4"), "same": np.ones(shape), "text": np.array(["x"])}, tmp_path / name
        )
    found = [(each.key, each.changed, each.max_abs) for each in shardckpt.diff(tmp_path / "a", tmp_path / "b")]
    assert found == [("x", np.prod(shape), 0.5)] * (0 not in shape)


def test_verify_claims_only_the_checksums_that_are_there(tmp_path):
    for has_crcs in (False, True):
        torch.serialization.set_crc32_options(has_crcs)
        dcp.save(tensors(0, elements=4), checkpoint_id=tmp_path / str(has_crcs), no_dist=True)
    assert [shardckpt.verify(tmp_path / name).checksums for name in ("False", "True")] == [False, True]


def test_verify_asks_safetensors_whether_a_file_opens(tmp_path, run):
    header = b'{"__metadata__":{"steps":3},"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    (file := tmp_path / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\x07")
    assert "safetensors does not open" in shardckpt.verify(file).findings[0].problem
    shardckpt.convert(file, tmp_path / "out.safetensors")
    assert shardckpt.verify(tmp_path / "out.safetensors").ok


def test_plain_tensors_that_differ_between_the_ranks_files(tmp_path, run):
    files = [tmp_path / f"model_world_size_2_rank_{rank}.pt" for rank in range(2)]
    for rank, file in enumerate(files):
        torch.save({"same": torch.ones(2), "own": torch.full((2,), rank)}, file)
    assert shardckpt.convert(tmp_path, run).left_out == ("the other ranks' copies of model.own",)
    torch.save({"same": torch.ones(2), "own": torch.ones(2), "later stage": torch.ones(2)}, files[1])
    with pytest.raises(shardckpt.UnsupportedError, match="Only some ranks have later stage"):
        shardckpt.convert(tmp_path, tmp_path / "never")
