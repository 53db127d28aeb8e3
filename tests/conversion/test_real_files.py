"""Files as other tools leave them. The right answer is what those tools load."""

import pathlib
import random
from collections import deque
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.files import names
from support.language_models import tiny_gpt2
from support.ranks import in_new_process, on_ranks
from support.trees import assert_same, frozen

import shardckpt


def unet(seed=0):
    import diffusers

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)


@pytest.mark.parametrize("make", [tiny_gpt2, unet])
@pytest.mark.parametrize("limit", ["1GB", "4KB"])
def test_a_folder_with_only_a_variant(tmp_path, make, limit):
    (model := make().half()).save_pretrained(folder := tmp_path / "in", variant="fp16", max_shard_size=limit)
    assert shardckpt.convert(folder, tmp_path / "out", to="hf").left_out == ()
    back = type(model).from_pretrained(tmp_path / "out").half()
    assert_same(frozen(back), frozen(model))

    model.save_pretrained(folder, variant="ema", max_shard_size=limit)
    with pytest.raises(shardckpt.UsageError, match="several variants"):
        shardckpt.convert(folder, tmp_path / "no")
    first = next(name for name in names(folder) if "fp16" in name and "-of-" not in name)
    assert not shardckpt.diff(
        shardckpt.convert(folder / first, tmp_path / "one", to="safetensors").path,
        shardckpt.convert(tmp_path / "out", tmp_path / "two", to="safetensors").path,
    )


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def two_models(folder, save):
    from accelerate import Accelerator

    accelerator, counter = Accelerator(cpu=True), Counter()
    torch.manual_seed(accelerator.process_index + 10 * save)
    models = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()) for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters(), 0.1) for model in models]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 2) for optimizer in optimizers]
    first, second, *steppers = accelerator.prepare(*models, *optimizers, *schedulers)
    accelerator.register_for_checkpointing(counter)

    def three_steps():
        for _ in range(3):
            counter.count += 1
            noise = random.random() + np.random.rand() + counter.count
            accelerator.backward(second(first(torch.eye(4) * noise)).square().sum())
            for each in steppers:
                each.step()

    if save:
        three_steps()
        accelerator.save_state(folder / "state")
    else:
        assert shardckpt.resume(accelerator, folder / "run") == 3
    first.zero_grad(), second.zero_grad()
    three_steps()
    return list(map(frozen, models))


@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_accelerator_goes_on_exactly_from_its_save_state(tmp_path, ranks):
    unbroken = on_ranks(ranks, two_models, tmp_path, True)
    assert shardckpt.convert(tmp_path / "state", tmp_path / "run", step=3).left_out == ()
    assert_same(on_ranks(ranks, two_models, tmp_path, False), unbroken)


def diffusers_script(folder, save):
    from accelerate import Accelerator

    def save_hook(models, weights, place):
        for name, each in (("unet", models[0]), ("unet_ema", average)):
            each.save_pretrained(f"{place}/{name}")
        weights.clear()

    def load_hook(models, place):
        for name, each in (("unet", models.pop()), ("unet_ema", average)):
            each.load_state_dict(type(each).from_pretrained(place, subfolder=name).state_dict())

    accelerator, model, average = Accelerator(cpu=True), unet(save), unet(2 + save)
    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if save:
        accelerator.backward(model(torch.randn(1, 3, 4, 4), 1).sample.square().sum())
        optimizer.step()
        accelerator.save_state(folder / "checkpoint-1")
    else:
        shardckpt.resume(accelerator, folder / "run")
    return frozen(model), frozen(average), optimizer.state_dict()["state"]


@pytest.mark.slow
def test_a_diffusers_scripts_checkpoint_exports_and_resumes(tmp_path):
    saved = in_new_process(diffusers_script, tmp_path, True)
    shardckpt.convert(tmp_path / "checkpoint-1", tmp_path / "run", step=1)
    assert_same(in_new_process(diffusers_script, tmp_path, False), saved)
    for only, wanted in ((None, saved[0]), (["unet_ema"], saved[1])):
        shardckpt.convert(tmp_path / "checkpoint-1", tmp_path / "out", to="hf", only=only, force=True)
        assert_same(frozen(type(unet()).from_pretrained(tmp_path / "out")), wanted)


def test_fp4_in_both_directions(tmp_path, run):
    codes = torch.arange(32, dtype=torch.uint8).reshape(4, 8)
    save_file({"weight": codes.view(torch.float4_e2m1fn_x2)}, tmp_path / "in.safetensors")
    shardckpt.convert(tmp_path / "in.safetensors", run)
    shardckpt.convert(run, tmp_path / "out.safetensors", dtype="bf16")
    for found in (shardckpt.read(run)["weight"], load_file(tmp_path / "out.safetensors")["weight"]):
        assert found.dtype == torch.float4_e2m1fn_x2 and found.view(torch.uint8).equal(codes)


def test_read_and_convert_cast_alike(tmp_path, run):
    fp8, scale = torch.randn(4, 4).to(torch.float8_e4m3fn), torch.rand(4, 1)
    kept = {"a.weight": fp8, "a.weight_scale": scale, "b.weight": fp8.view(torch.int8).clone(), "b.scales": scale + 1}
    cast = {"a.bias": scale + 2, "c.weight": fp8.clone(), "norm.scale": fp8[0].clone()}
    shardckpt.save({"model": kept | cast}, run)
    wanted = kept | {name: tensor.bfloat16() for name, tensor in cast.items()}
    for keys in (None, ["model.a.weight"]):
        shardckpt.convert(run, tmp_path / "out.pt", dtype="bf16", only=keys, force=True)
        for found in (shardckpt.read(run, dtype="bf16", keys=keys), torch.load(tmp_path / "out.pt")):
            assert_same(found["model"], {"a.weight": fp8} if keys else wanted)


@pytest.mark.parametrize("text", [r"C:\data\run 1\train.csv", r"\\server\share\a", r"a\b"])
def test_windows_paths(tmp_path, run, text):
    path = pathlib.PureWindowsPath(text)

    class AsOnWindows:
        def __reduce__(self):
            return pathlib.WindowsPath, path.parts

    torch.save({"concrete": AsOnWindows(), "pure": path}, tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run)
    assert [pathlib.PureWindowsPath(str(each)) for each in shardckpt.read(run).values()] == [path, path]


def doubled(kind, depth, leaf=()):
    return kind([doubled(kind, depth - 1, leaf)] * 2 if depth else leaf)


@pytest.mark.parametrize(
    "make", [lambda: doubled(list, 18), lambda: {doubled(tuple, 20): 1}, lambda: doubled(list, 14, [bytes(50_000)])]
)
def test_a_small_pickle_cannot_stand_for_a_huge_tree(tmp_path, run, make):
    torch.save({"x": make()}, tmp_path / "in.pt")
    with pytest.raises(shardckpt.UnsupportedError, match="with each reference counted anew"):
        shardckpt.convert(tmp_path / "in.pt", run)


def test_bulk_data_in_a_pickle_goes_into_shards(tmp_path, run):
    draw = np.random.default_rng(0)
    tree = {"buffer": deque((draw.random(100), at) for at in range(2000)), "frames": draw.random((300, 400))}
    torch.save(tree, tmp_path / "in.pt")
    folder = shardckpt.convert(tmp_path / "in.pt", run).path
    assert (folder / "manifest").stat().st_size < 2000
    shardckpt.convert(run, tmp_path / "out.pt")
    for found in (shardckpt.read(run), torch.load(tmp_path / "out.pt", weights_only=False)):
        assert_same(found, tree)


class Transition(NamedTuple):
    action: int
    reward: float


def test_a_pickled_named_tuple_comes_back_as_its_class(run, tmp_path):
    torch.save({"memory": [Transition(1, 0.5)]}, tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run)
    shardckpt.load(target := {"memory": []}, run)
    assert target["memory"] == [(1, 0.5)] and type(target["memory"][0]) is Transition


@pytest.mark.parametrize("state", [b'{"global_step": 7.0}', b'\xef\xbb\xbf{\r\n"global_step": 7}'])
def test_a_trainers_state_that_another_tool_has_written_again(run, tmp_path, state):
    tiny_gpt2().save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "trainer_state.json").write_bytes(state)
    assert shardckpt.convert(tmp_path / "in", run).step == 7
