"""Layers that accelerate has offloaded, and the hooks of its save_state and load_state."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from support.files import contents, flip, shards
from support.ranks import on_ranks
from support.trees import assert_same, frozen
from torch import nn

import shardckpt

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.oldest
X = torch.arange(12).view(3, 4) % 8


def model_of(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(8, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 8))
    model[2].weight = model[0].weight
    model(X)
    return model.to(dtype).eval()


def dispatched(places):
    return lambda model, folder: accelerate.dispatch_model(
        model, dict(zip("012", places, strict=True)), main_device="cpu", offload_dir=folder, offload_buffers=True
    )


OFFLOADS = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, "cpu"),
    "cpu, whole blocks": lambda model, folder: accelerate.cpu_offload(model, "cpu", True, None, ["Sequential"]),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, "cpu", offload_buffers=True),
    "a block on disk": dispatched(["cpu", "disk", "cpu"]),
    "ties on disk": dispatched(["disk", "cpu", "disk"]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", OFFLOADS)
def test_an_offloaded_model_saves_and_loads(tmp_path, run, how, dtype):
    saved, loaded = (OFFLOADS[how](model_of(seed, dtype), tmp_path / str(seed)) for seed in (1, 2))
    saved(X), loaded(X)
    empty = [name for name, each in saved.named_parameters() if each.is_meta]
    shardckpt.save_async(saved, run).result()
    assert_same(shardckpt.read(run)["model"], frozen(model_of(1, dtype)))
    shardckpt.load(loaded, run)
    for model in (saved, loaded, loaded):
        assert torch.equal(model(X), model_of(1, dtype)(X))
        assert empty == [name for name, each in model.named_parameters() if each.is_meta] != []


def test_a_failed_load_leaves_the_offloaded_files_alone(tmp_path, run):
    flip(shards(shardckpt.save(model_of(1), run).path)[0])
    model = OFFLOADS["disk"](model_of(2), tmp_path / "offload")
    before = contents(tmp_path / "offload")
    with pytest.raises(shardckpt.DamagedError):
        shardckpt.load(model, run)
    assert contents(tmp_path / "offload") == before


def test_a_published_model_s_own_files_are_not_written_to(tmp_path, run):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    base, tuned = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    base.save_pretrained(tmp_path / "base")
    before = contents(tmp_path / "base")
    places = {
        "model.layers": "disk",
        "lm_head": "disk",
        **{f"model.{x}": "cpu" for x in ("embed_tokens", "norm", "rotary_emb")},
    }
    model = type(base).from_pretrained(tmp_path / "base", device_map=places, offload_folder=tmp_path / "offload")

    shardckpt.save(model, run)
    assert_same(shardckpt.read(run)["model"], frozen(base))
    shardckpt.save(tuned, run)
    shardckpt.load(model, run)
    assert torch.equal(model(X).logits, tuned(X).logits)
    assert model.lm_head.weight.is_meta and contents(tmp_path / "base") == before


def job_with_hooks(seed):
    """As in diffusers' scripts: the first rank writes the model and a moving average, and all read them."""
    accelerator = accelerate.Accelerator(cpu=True)
    model, kept = accelerator.prepare(model_of(seed)), {"average": copy.deepcopy(model_of(seed + 10))}

    def saving(models, weights, folder):
        if accelerator.is_main_process:
            os.makedirs(f"{folder}/ema/deep")
            torch.save(kept["average"].state_dict(), f"{folder}/ema/deep/weights.pt")
            torch.save(weights[0], f"{folder}/own.pt")
            open(f"{folder}/empty", "w").close()
        weights.clear()

    def loading(models, folder):
        kept["average"].load_state_dict(torch.load(f"{folder}/ema/deep/weights.pt"))
        accelerator.unwrap_model(models.pop()).load_state_dict(torch.load(f"{folder}/own.pt"))
        kept["has empty"] = os.path.exists(f"{folder}/empty")

    accelerator.register_save_state_pre_hook(saving)
    accelerator.register_load_state_pre_hook(loading)
    return accelerator, model, kept


def save_both_ways(folder):
    accelerator = job_with_hooks(1)[0]
    accelerator.save_state(folder / "stock")
    shardckpt.save(accelerator, folder / "run", step=1)


def load_both_ways(folder):
    (stock, stock_model, stock_kept), (ours, model, kept) = job_with_hooks(2), job_with_hooks(3)
    stock.load_state(folder / "stock")
    assert shardckpt.resume({"job": ours}, folder / "run") == 1
    assert_same(frozen(model), frozen(stock_model))
    assert_same(frozen(kept["average"]), frozen(stock_kept["average"]))
    return kept["has empty"] and (not dist.is_initialized() or dist.get_world_size())


@pytest.mark.parametrize("saving, loading", [(0, 0), (2, 2), (2, 3)])
def test_the_hooks_of_save_state_and_load_state_run(tmp_path, saving, loading):
    on_ranks(saving, save_both_ways, tmp_path)
    assert all(on_ranks(loading, load_both_ways, tmp_path))


def load_a_file_from_outside(run):
    shardckpt.save({"accelerator_hooks": {"../outside": torch.ones(1, dtype=torch.uint8)}}, run)
    with pytest.raises(shardckpt.MismatchError, match="outside: it is no file that a hook wrote"):
        shardckpt.load(job_with_hooks(1)[0], run, strict=False)


def test_a_saved_name_is_never_a_path_out_of_the_folder(run):
    on_ranks(0, load_a_file_from_outside, run)


def load_with_a_skip(folder):
    save_both_ways(folder)
    accelerator, model, _ = job_with_hooks(2)
    name, before = "1.0.weight", model[1][0].weight.detach().clone()
    shardckpt.load(accelerator, folder / "run", skip=[f"model.{name}"])
    assert_same(frozen(model), type(frozen(model))({**frozen(model_of(1)), name: before}))


def test_a_hook_that_loads_the_whole_model_does_not_undo_a_skip(tmp_path):
    on_ranks(0, load_with_a_skip, tmp_path)
