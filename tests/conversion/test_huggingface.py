"""Hugging Face folders in and out, checked by transformers and peft themselves."""

import json

import pytest
import torch
from support.language_models import logits, tiny_gpt2, with_lora
from support.trees import assert_same

import shardckpt
from shardckpt.conversion.writers import huggingface

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.oldest
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def as_edited_on_windows(file):
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.slow
def test_distilgpt2_and_its_adapter_give_the_same_logits_after_every_export(tmp_path, run):
    model = from_pretrained("distilbert/distilgpt2")
    shardckpt.save(model, run, step=0)
    shardckpt.convert(run, tmp_path / "hf", to="hf")
    assert_same(logits(from_pretrained(tmp_path / "hf")), logits(model))
    model = with_lora(model)
    assert shardckpt.save(model, run, step=1, trainable_only=True).bytes_written < 1 << 20
    shardckpt.convert(run, tmp_path / "adapter", to="peft")
    adapted = peft.PeftModel.from_pretrained(from_pretrained(tmp_path / "hf"), tmp_path / "adapter")
    assert_same(logits(adapted), logits(model))
    shardckpt.convert(run, tmp_path / "merged", to="hf", merge_lora=True, base="distilbert/distilgpt2")
    assert_same(logits(from_pretrained(tmp_path / "merged")), logits(model.merge_and_unload()))


@pytest.fixture
def sharded(tmp_path):
    tiny_gpt2().save_pretrained(tmp_path / "sharded", max_shard_size="6KB")
    return tmp_path / "sharded"


def as_bin_files(folder):
    import safetensors.torch

    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for file in folder.glob("*.safetensors"):
        torch.save(safetensors.torch.load_file(file), file.with_suffix(".bin"))
        file.unlink()
    (folder / "model.safetensors.index.json").unlink()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index, indent=1).replace(".safetensors", ".bin"))


@pytest.mark.parametrize("change", [lambda _: None, as_bin_files])
def test_a_sharded_folder_goes_in_and_out(sharded, run, tmp_path, change, monkeypatch):
    change(sharded)
    for file in sharded.glob("*.json"):
        as_edited_on_windows(file)
    shardckpt.convert(sharded, run)
    target = tiny_gpt2(1)
    shardckpt.load(target, run)
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 6000)
    shardckpt.convert(run, tmp_path / "out", to="hf")
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert_same([logits(target), logits(from_pretrained(tmp_path / "out"))], [logits(tiny_gpt2())] * 2)


def test_a_missing_or_foreign_shard_is_named(sharded, run):
    shard, index = sorted(sharded.glob("*.safetensors"))[1], sharded / "model.safetensors.index.json"
    shard.rename(sharded.parent / shard.name)
    assert f"{shard} is missing" in shardckpt.verify(sharded).findings[0].problem
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    with pytest.raises(shardckpt.DamagedError, match="not a plain file name"):
        shardckpt.convert(sharded, run)


def test_dtype_reaches_the_config_and_force_clears_old_shards(sharded, run):
    shardckpt.save({"model": tiny_gpt2(1), "extra": torch.ones(1)}, run)
    with pytest.raises(shardckpt.UsageError, match="--force"):
        shardckpt.convert(run, sharded, to="hf")
    shardckpt.convert(run, sharded, to="hf", only=["*"], dtype=torch.bfloat16, force=True)
    assert [file.name for file in sharded.glob("model*")] == ["model.safetensors"]
    assert_same(logits(from_pretrained(sharded, dtype="auto")), logits(tiny_gpt2(1).bfloat16()))


def test_a_source_without_a_config_asks_for_one(sharded, tmp_path):
    torch.save(tiny_gpt2(1).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(shardckpt.UsageError, match="--config"):
        shardckpt.convert(tmp_path / "weights.pt", tmp_path / "out", to="hf")
    shardckpt.convert(tmp_path / "weights.pt", tmp_path / "out", to="hf", config=sharded / "config.json")
    assert_same(logits(from_pretrained(tmp_path / "out")), logits(tiny_gpt2(1)))


def test_an_edited_adapter_config_reads_the_same(tmp_path):
    with_lora(tiny_gpt2()).save_pretrained(tmp_path / "adapter")
    shardckpt.convert(tmp_path / "adapter", tmp_path / "clean", to="peft")
    as_edited_on_windows(tmp_path / "adapter/adapter_config.json")
    shardckpt.convert(tmp_path / "adapter", tmp_path / "edited", to="peft")
    assert len({(tmp_path / name / "adapter_config.json").read_bytes() for name in ("clean", "edited")}) == 1
