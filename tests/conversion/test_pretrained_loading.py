"""A save_pretrained folder, once converted, loads into its model as from_pretrained loads it."""

import pytest
import torch
import torch.distributed as dist
from support.files import flip, shards
from support.language_models import logits, tiny_gpt2, tiny_mixtral
from support.ranks import on_ranks
from support.setups import whole
from support.trees import assert_same, frozen, network
from torch import nn

import shardckpt

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oldest


@pytest.fixture
def converted(tmp_path, run):
    tiny_mixtral().save_pretrained(tmp_path / "folder")
    shardckpt.convert(tmp_path / "folder", run, step=1)
    return run


def test_experts_are_fused_also_into_another_dtype_or_a_wrapper(converted):
    narrow, wrapper = tiny_mixtral(1).bfloat16(), nn.ModuleDict({"lm": tiny_mixtral(1)})
    shardckpt.load(narrow, converted)
    shardckpt.load(wrapper, converted, rename={"model": "model.lm"})
    assert_same([frozen(narrow), frozen(wrapper.lm)], [frozen(tiny_mixtral().bfloat16()), frozen(tiny_mixtral())])


def test_a_lone_file_of_such_a_folder_loads_too(tmp_path, converted):
    shardckpt.convert(tmp_path / "folder/model.safetensors", tmp_path / "lone")
    shardckpt.load(model := tiny_mixtral(1), tmp_path / "lone")
    assert_same(frozen(model), frozen(tiny_mixtral()))


def test_a_missing_expert_is_a_mismatch_that_changes_nothing(tmp_path, converted):
    weights = shardckpt.read(converted)["model"]
    del weights[next(name for name in weights if name.endswith("experts.1.w1.weight"))]
    shardckpt.save({"model": weights}, tmp_path / "short")
    with pytest.raises(shardckpt.MismatchError, match="experts"):
        shardckpt.load(model := tiny_mixtral(1), tmp_path / "short")
    assert_same(frozen(model), frozen(tiny_mixtral(1)))


def test_damage_is_found_and_passed_over(tmp_path, converted):
    tiny_mixtral(2).save_pretrained(tmp_path / "newer")
    newer = shardckpt.convert(tmp_path / "newer", converted, step=2, force=True)
    flip(max(shards(newer.path), key=lambda file: file.stat().st_size))
    assert shardckpt.resume(model := tiny_mixtral(1), converted) == 1
    assert_same(frozen(model), frozen(tiny_mixtral()))


def test_a_base_models_folder_with_old_buffers_loads_as_from_pretrained_does(tmp_path, run):
    base = tiny_gpt2().transformer
    base.save_pretrained(tmp_path / "base", state_dict={**base.state_dict(), "h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    shardckpt.convert(tmp_path / "base", run)
    result = shardckpt.load(model := tiny_gpt2(1), run)
    assert "h.0.attn.bias" in result.skipped[0]
    assert_same(logits(model), logits(tiny_gpt2()))


def load_split(run):
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    sharded, model = tiny_mixtral(1), tiny_mixtral(2)
    for part in (*sharded.model.layers, sharded):
        torch.distributed.fsdp.fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
    shardckpt.load(sharded, run)
    zero = {"stage": 3, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    as_in_a_trainer = HfDeepSpeedConfig(config)  # while it lives, transformers splits each model that it builds
    shardckpt.load(engine, run, skip=["optimizer"])
    del as_in_a_trainer
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [{name: whole(x).clone() for name, x in each.state_dict().items()} for each in (sharded, model)]


@pytest.mark.slow
def test_each_rank_of_fsdp2_and_zero3_gets_its_part_of_a_fused_tensor(converted):
    pytest.importorskip("deepspeed")
    assert_same(on_ranks(2, load_split, converted)[1], [dict(frozen(tiny_mixtral()))] * 2)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model, "epoch": 3}])
def test_a_model_that_was_pickled_whole_gives_its_weights(tmp_path, run, wrap):
    saved = network(0)
    saved.register_buffer("scratch", torch.ones(1), persistent=False)
    torch.save(wrap(saved), tmp_path / "whole.pt")
    shardckpt.convert(tmp_path / "whole.pt", run)
    shardckpt.load(target := network(1), run)
    assert_same(frozen(target), frozen(saved))


def test_a_config_that_is_no_json_does_not_stop_a_loose_load(run):
    saved, target = (nn.ModuleDict({"lm": tiny_gpt2(), name: nn.Linear(1, 1)}) for name in ("old", "new"))
    target.lm.config.loss = nn.MSELoss()
    nn.init.zeros_(target.lm.lm_head.weight)
    shardckpt.save(saved, run)
    shardckpt.load(target, run, strict=False)
    assert_same(frozen(target.lm), frozen(saved.lm))
