"""Folders that DeepSpeed and torch.distributed.checkpoint wrote."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch.distributed.checkpoint as dcp
from support.files import DATA, flip
from support.forgery import Payload
from support.ranks import on_ranks
from support.setups import build
from support.trees import assert_same, tensors
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardckpt

OLDER = DATA / "deepspeed"


def save_both_ways(kind, root):
    setup = build(kind, 0)
    setup.train(range(3))
    setup.engine.save_checkpoint(root / "theirs", client_state={"epoch": 4})
    shardckpt.save(setup.engine, root / "live")
    return None if "robin" in kind else setup.gathered()


def resumed(kind, run):
    setup = build(kind, 1)
    assert shardckpt.resume(setup.target, run) == 3
    state = setup.gathered()
    setup.train([3])
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    "world, kind, into",
    [
        (2, "zero1+fp16", "zero3+fp16"),
        (2, "zero1+bf16+acc32", "zero2+bf16"),
        (2, "zero2+robin", None),
        (2, "zero3+bf16+subgroups", "zero1+bf16"),
        (11, "zero2", "zero3"),
        (2, "zero3", "fsdp"),
    ],
)
def test_a_zero_folder_equals_the_live_engine_and_resumes_at_another_size(tmp_path, run, world, kind, into):
    pytest.importorskip("deepspeed")
    expected = on_ranks(world, save_both_ways, kind, tmp_path)[0]
    assert shardckpt.convert(tmp_path / "theirs", run).step == 3
    converted, live = shardckpt.read(run), shardckpt.read(tmp_path / "live")
    for key in ("model", "scheduler", "engine"):
        assert_same(converted[key], live[key])
    assert_same(converted["optimizer"]["state"], live["optimizer"]["state"])
    if "robin" not in kind:
        assert converted["optimizer"]["param_groups"] == live["optimizer"]["param_groups"]
    assert converted["epoch"] == 4 and converted["model"]["head.weight"] is converted["model"]["embed.weight"]
    if into:
        assert_same(on_ranks(3, resumed, into, run)[0], expected)
    if world == 11:
        next((tmp_path / "theirs").glob("*/zero_pp_rank_10_*optim_states.pt")).unlink()
        with pytest.raises(shardckpt.DamagedError, match="file of rank 10"):
            shardckpt.convert(tmp_path / "theirs", tmp_path / "never")


@pytest.mark.parametrize("folder", sorted(OLDER.iterdir()), ids=lambda folder: folder.name)
def test_folders_of_older_deepspeed_versions(folder, run, tmp_path):
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    shardckpt.convert(folder, run)
    shardckpt.convert(folder, tmp_path / "fp32.safetensors", dtype="fp32")
    found = {f"model/{name}": t for name, t in safetensors.torch.load_file(tmp_path / "fp32.safetensors").items()}
    tree = shardckpt.read(run)
    state = {
        id(tree["model"][key.removeprefix("model.")]): fields for key, fields in tree["optimizer"]["state"].items()
    }
    for key, tensor in expected.items():
        kind, name, *moment = key.split("/")
        value = state[id(tree["model"][name])][moment[0]] if kind == "optim" else found[key]
        assert_same(value, tensor.to(value.dtype) if kind == "model" else tensor, key)


@pytest.fixture
def stage2(tmp_path):
    return Path(shutil.copytree(OLDER / "0.14.4-stage2-bf16", tmp_path / "zero"))


def test_a_tag_a_bare_model_file_and_an_edited_latest(stage2, tmp_path):
    (tag,) = stage2.glob("global_step*")
    (stage2 / "latest").write_bytes(b"\xef\xbb\xbf" + tag.name.encode() + b"\r\n")
    for name, source in (("parent", stage2), ("tag", tag), ("bare", tag / "mp_rank_00_model_states.pt")):
        shardckpt.convert(source, tmp_path / name)
    assert shardckpt.diff(tmp_path / "parent", tmp_path / "tag") == []
    assert_same(shardckpt.read(tmp_path / "bare")["module"], shardckpt.read(tmp_path / "tag")["model"])


def test_latest_cannot_lead_out_of_the_folder(stage2, run):
    (stage2 / "latest").write_text("../zero")
    with pytest.raises(shardckpt.DamagedError, match="not a plain file name"):
        shardckpt.convert(stage2, run)


def test_a_cut_rank_file_is_refused(stage2, run):
    file = next(stage2.glob("*/*rank_1_*optim_states.pt"))
    os.truncate(file, file.stat().st_size // 2)
    assert file.name in shardckpt.verify(stage2).findings[0].problem
    with pytest.raises(shardckpt.DamagedError, match="cut short"):
        shardckpt.convert(stage2, run)


@pytest.mark.slow
def test_deepspeed_is_not_imported_to_convert_or_to_save(stage2, run):
    script = (
        "import sys, shardckpt\n"
        "shardckpt.convert(*sys.argv[1:])\n"
        "shardckpt.save({'x': 1}, sys.argv[2])\n"
        "assert not {'deepspeed', 'transformers', 'peft', 'accelerate', 'lightning', 's3fs'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, stage2, run], check=True)


def save_with_dcp(folder):
    setup = build("fsdp+tp", 0)
    setup.train(range(3))
    model, optimizer = get_state_dict(setup.model, setup.optimizer)
    dcp.save(
        {"model": model, "optimizer": optimizer, "scheduler": setup.target["scheduler"].state_dict()},
        checkpoint_id=folder,
    )
    return setup.gathered()


def test_a_dcp_folder_resumes_in_one_process(tmp_path, run):
    expected = on_ranks(4, save_with_dcp, tmp_path / "dcp")[0]
    shardckpt.convert(tmp_path / "dcp", run, step=3)
    assert_same(resumed("plain", run), expected)


def test_dcp_damage_and_payloads(tmp_path, run):
    folder, harmless = tmp_path / "dcp", Payload(os.mkdir, (str(tmp_path / "ran"),))
    dcp.save({**tensors(0), "object": harmless}, checkpoint_id=folder, no_dist=True)
    assert shardckpt.convert(folder, run).objects == ("object: posix.mkdir",)
    flip(folder / "__0_0.distcp", 300_000)
    assert "CRC" in shardckpt.verify(folder).findings[0].problem
    (folder / ".metadata").write_bytes(pickle.dumps(harmless))
    assert "malformed" in shardckpt.verify(folder).findings[0].problem
    (folder / ".metadata").unlink()
    assert "never finished" in shardckpt.verify(folder).findings[0].problem
    assert not (tmp_path / "ran").exists()
