"""PEFT models: saving, trainable_only, export and merging, against PEFT itself."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support.files import flip, shards
from support.language_models import TOKENS, logits, tiny_gpt2, with_lora
from support.ranks import on_ranks
from support.setups import whole
from support.trees import assert_same, frozen

import shardckpt

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
ADAPTERS = {
    "plain": {},
    "scaled": {
        "use_rslora": True,
        "rank_pattern": {"c_fc": 4},
        "alpha_pattern": {"c_fc": 3},
        "target_modules": "all-linear",
    },
    "modules_to_save": {"modules_to_save": ["ln_f", "lm_head"]},
    "embedding": {"target_modules": ["wpe", "c_attn"]},
    "bias": {"bias": "all"},
    "dora": {"use_dora": True},
}


@pytest.fixture
def base(tmp_path):
    tiny_gpt2().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    return model


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_load_export_and_import_agree_with_peft(base, run, tmp_path, kind, trainable_only):
    model = trained(with_lora(from_pretrained(base), **ADAPTERS[kind]))
    shardckpt.save(model, run, trainable_only=trainable_only)
    shardckpt.convert(run, tmp_path / "ours", to="peft")
    model.save_pretrained(tmp_path / "theirs")
    assert_same(
        *(safetensors.torch.load_file(tmp_path / side / "adapter_model.safetensors") for side in ("ours", "theirs"))
    )
    assert_same(logits(peft.PeftModel.from_pretrained(from_pretrained(base), tmp_path / "ours")), logits(model))
    shardckpt.convert(tmp_path / "theirs", tmp_path / "imported")
    for source in (run, tmp_path / "imported"):
        target = with_lora(from_pretrained(base), 1, **ADAPTERS[kind])
        shardckpt.load(target, source)
        assert_same(logits(target), logits(model))


@pytest.mark.parametrize("source", ["full", "trainable_only", "adapter"])
@pytest.mark.parametrize("kind", [kind for kind in ADAPTERS if kind != "dora"])
def test_merging_matches_merge_and_unload(base, run, tmp_path, kind, source):
    model = trained(with_lora(from_pretrained(base), **ADAPTERS[kind]))
    if source == "adapter":
        model.save_pretrained(run)
    else:
        shardckpt.save(model, run, trainable_only=source != "full")
    shardckpt.convert(run, tmp_path / "merged", to="hf", merge_lora=True, base=None if source == "full" else base)
    assert_same(frozen(from_pretrained(tmp_path / "merged")), frozen(model.merge_and_unload()))


@pytest.mark.parametrize("named", ["use_dora", "IA3"])
def test_what_cannot_be_merged_is_refused(run, tmp_path, named):
    ia3 = peft.IA3Config(target_modules=["c_attn"], feedforward_modules=[], fan_in_fan_out=True)
    shardckpt.save(
        peft.get_peft_model(tiny_gpt2(), ia3) if named == "IA3" else with_lora(tiny_gpt2(), use_dora=True), run
    )
    with pytest.raises(shardckpt.UnsupportedError, match=named):
        shardckpt.convert(run, tmp_path / "merged", to="hf", merge_lora=True)
    assert not (tmp_path / "merged").exists()


def test_the_frozen_base_is_linked_not_rewritten(run):
    model = with_lora(tiny_gpt2())
    shardckpt.save(model, run)
    frozen_bytes = sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)
    assert shardckpt.save(trained(model), run).bytes_reused > frozen_bytes


def test_the_wrong_base_is_an_error(base, run, tmp_path):
    shardckpt.save(with_lora(from_pretrained(base)), run, trainable_only=True)
    assert all("lora" in name for name in shardckpt.read(run)["model"])
    other = from_pretrained(base)
    other.transformer.wpe.weight.data[[0, 1]] = other.transformer.wpe.weight.data[[1, 0]]
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(shardckpt.MismatchError, match="wpe.weight: wrong base model"):
        shardckpt.load(with_lora(other), run)
    with pytest.raises(shardckpt.MismatchError, match="Wrong base model: transformer.wpe"):
        shardckpt.convert(run, tmp_path / "merged", to="hf", merge_lora=True, base=tmp_path / "other")


def test_partial_saves_never_push_out_the_last_intact_full_one(run):
    model = with_lora(tiny_gpt2())
    shardckpt.save(model, run, step=1, reuse=False)
    flip(shards(shardckpt.save(model, run, step=2, reuse=False).path)[0])
    for step in (3, 4, 5):
        shardckpt.save(model, run, step=step, keep=1, trainable_only=True)
    assert [each.step for each in shardckpt.checkpoints(run) if each.status == "committed"] == [1, 5]


def test_several_adapters(base, run, tmp_path):
    def build(seed):
        model = with_lora(from_pretrained(base), seed)
        model.add_adapter(
            "other", peft.LoraConfig(r=3, target_modules=["c_fc"], fan_in_fan_out=True, init_lora_weights=False)
        )
        return model

    model, target = build(0), build(1)
    shardckpt.save(model, run, trainable_only=True)
    shardckpt.load(target, run)
    assert_same(frozen(target), frozen(model))
    shardckpt.convert(run, tmp_path / "both", to="peft")
    model.set_adapter("other")
    assert_same(logits(peft.PeftModel.from_pretrained(from_pretrained(base), tmp_path / "both/other")), logits(model))
    shardckpt.convert(run, tmp_path / "merged", to="hf", merge_lora=True, adapter="other", base=base)
    assert_same(logits(from_pretrained(tmp_path / "merged")), logits(model.merge_and_unload()))


def test_resized_embeddings_are_kept(base, run, tmp_path):
    def resized(seed):
        model = from_pretrained(base)
        torch.manual_seed(seed)
        model.resize_token_embeddings(53, mean_resizing=False)
        return model

    model, target = with_lora(resized(0)), with_lora(resized(1), 1)
    shardckpt.save(model, run, trainable_only=True)
    shardckpt.load(target, run)
    shardckpt.convert(run, tmp_path / "adapter", to="peft")
    shardckpt.convert(run, tmp_path / "merged", to="hf", merge_lora=True, base=base)
    exported = peft.PeftModel.from_pretrained(resized(2), tmp_path / "adapter")
    assert_same([logits(target), logits(exported)], [logits(model)] * 2)
    assert_same(logits(from_pretrained(tmp_path / "merged")), logits(model.merge_and_unload()))


def split_over_ranks(kind, seed):
    model = with_lora(tiny_gpt2(), seed)
    if kind == "fsdp":
        torch.distributed.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        return model
    import deepspeed

    zero = {"stage": 3, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def save_split(kind, root):
    model = split_over_ranks(kind, 0)
    model(input_ids=TOKENS, labels=TOKENS)
    first, second = (shardckpt.save(model, root / "full") for _ in range(2))
    shardckpt.save(model, root / "partial", trainable_only=True)
    if kind == "zero3":
        model.save_checkpoint(root / "theirs", exclude_frozen_parameters=True)
    return second.bytes_reused / first.bytes_written


def load_split(kind, run):
    model = split_over_ranks(kind, 1)
    shardckpt.load(model, run, strict=True, skip=["optimizer"])
    return whole(logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("kind, other", [("zero3", "fsdp"), ("fsdp", "zero3")])
def test_zero3_and_fsdp2_save_whole_tensors_and_know_the_base_at_any_split(tmp_path, kind, other):
    pytest.importorskip("deepspeed")
    model = with_lora(tiny_gpt2())
    assert on_ranks(2, save_split, kind, tmp_path)[0] > 0.6
    assert_same(shardckpt.read(tmp_path / "full")["model"], frozen(model))
    assert torch.allclose(on_ranks(3, load_split, other, tmp_path / "partial")[0], logits(model), atol=1e-6)
    model.save_pretrained(tmp_path / "reference")
    for source in ("partial", *["theirs"] * (kind == "zero3")):
        config = tmp_path / "reference/adapter_config.json" if source == "theirs" else None
        shardckpt.convert(tmp_path / source, tmp_path / f"{source}-adapter", to="peft", config=config)
        assert_same(logits(peft.PeftModel.from_pretrained(tiny_gpt2(), tmp_path / f"{source}-adapter")), logits(model))


def test_a_classifiers_random_head_does_not_make_its_base_another(base, run, tmp_path):
    def classifier(seed):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=0)
        return peft.get_peft_model(model, peft.LoraConfig("SEQ_CLS", target_modules=["c_attn"], fan_in_fan_out=True))

    shardckpt.save(model := trained(classifier(0)), run, trainable_only=True)
    shardckpt.load(target := classifier(1), run)
    assert_same(frozen(target), frozen(model))
    shardckpt.convert(run, tmp_path / "merged", to="hf", merge_lora=True, base=base)
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert_same(frozen(merged), frozen(model.merge_and_unload()))
