"""--merge-lora equals merge_and_unload for the adapters that were active, on the base as its files have it."""

import pytest
import torch
from support.language_models import logits, saved_weights, tiny_gpt2, tiny_llama, tiny_mixtral, with_lora
from support.trees import assert_same, frozen
from torch import nn

import shardckpt

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oldest
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def lora(*targets, **options):
    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)


@pytest.fixture
def assert_merges(tmp_path):
    def check(source, model, **options):
        result = shardckpt.convert(source, tmp_path / "ours", to="hf", merge_lora=True, **options)
        model.merge_and_unload().save_pretrained(tmp_path / "theirs")
        assert_same(saved_weights(tmp_path / "ours"), saved_weights(tmp_path / "theirs"))
        return result

    return check


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize("build, target", [(lambda: tiny_gpt2().transformer, "c_attn"), (tiny_mixtral, "q_proj")])
def test_a_base_whose_files_have_other_names(tmp_path, run, assert_merges, build, target, as_folder):
    build().save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(from_pretrained(tmp_path / "base"), lora(target))
    model.save_pretrained(run) if as_folder else shardckpt.save(model, run, trainable_only=True)
    assert_merges(run, model, base=tmp_path / "base")
    assert (
        type(from_pretrained(tmp_path / "ours")).__name__ == from_pretrained(tmp_path / "ours").config.architectures[0]
    )


def two_adapters():
    model = peft.get_peft_model(tiny_llama(), lora("q_proj", "v_proj"))
    model.add_adapter("other", lora("v_proj", "up_proj"))
    return model


@pytest.mark.parametrize(
    "prepare, left_out",
    [
        (lambda model: model.set_adapter("other"), ("the adapter default",)),
        (lambda model: model.base_model.set_adapter(["other", "default"]), ()),
        (lambda model: model.merge_adapter(), ("the adapter other",)),
    ],
)
def test_the_active_adapters_are_merged_once(run, assert_merges, prepare, left_out):
    prepare(model := two_adapters())
    shardckpt.save(model, run)
    assert assert_merges(run, model).left_out == left_out


def first_layer(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


@pytest.mark.parametrize(
    "prepare, trainable_only, message",
    [
        (lambda model: first_layer(model).scale_layer(0.3), False, "rescaled"),
        (lambda model: first_layer(model).merge(), False, "only some layers"),
        (lambda model: model.merge_adapter(), True, "merge_adapter"),
    ],
)
def test_what_would_differ_from_peft_is_refused(tmp_path, run, prepare, trainable_only, message):
    tiny_llama().save_pretrained(tmp_path / "base")
    prepare(model := two_adapters())
    shardckpt.save(model, run, trainable_only=trainable_only)
    with pytest.raises(shardckpt.UnsupportedError, match=message):
        shardckpt.convert(run, tmp_path / "out", to="hf", merge_lora=True, base=tmp_path / "base")


def test_an_adapter_in_fp32_on_a_base_in_bf16(run, assert_merges):
    model = peft.get_peft_model(tiny_llama().bfloat16(), lora("q_proj", "embed_tokens"))
    shardckpt.save(model, run)
    assert_merges(run, model)


def test_a_peft_model_inside_a_module(tmp_path, run, assert_merges):
    model = two_adapters()
    wrapper = nn.ModuleDict({"lm": model, "head": nn.Linear(1, 1, bias=False)})
    shardckpt.save({"model": wrapper, "optimizer": torch.optim.SGD(wrapper.parameters())}, run)
    result = shardckpt.convert(run, tmp_path / "adapter", to="peft", adapter="default")
    assert {"model.head.weight", "optimizer", "the base model's weights", "the adapter other"} <= set(result.left_out)
    assert_same(logits(peft.PeftModel.from_pretrained(tiny_llama(), tmp_path / "adapter")), logits(model))
    assert assert_merges(run, model).left_out == ("model.head.weight", "optimizer", "the adapter other")


def test_an_adapter_folder_brings_its_head_and_vocabulary_to_the_config(tmp_path, assert_merges):
    tiny_llama().save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForSequenceClassification
    base = kind.from_pretrained(tmp_path / "base", num_labels=6)
    base.resize_token_embeddings(70, mean_resizing=False)
    model = peft.get_peft_model(base, lora("q_proj", task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path / "adapter")
    assert "lm_head.weight of the base" in assert_merges(tmp_path / "adapter", model, base=tmp_path / "base").left_out
    assert_same(frozen(kind.from_pretrained(tmp_path / "ours")), frozen(base))


@pytest.mark.slow
@pytest.mark.parametrize("trainable_only", [False, True])
def test_qlora_merges_into_the_unquantized_base(tmp_path, run, assert_merges, trainable_only, caplog):
    pytest.importorskip("bitsandbytes")
    base, config = tmp_path / "base", transformers.BitsAndBytesConfig(load_in_4bit=True)
    tiny_llama().save_pretrained(base)
    quantized = from_pretrained(base, quantization_config=config, device_map="cpu", dtype=torch.float32)
    model = peft.get_peft_model(quantized, lora("q_proj"))
    model.save_pretrained(tmp_path / "adapter")
    shardckpt.save(model, run, trainable_only=trainable_only)
    with pytest.raises(shardckpt.ShardckptError, match="--base"):
        shardckpt.convert(run, tmp_path / "ours", to="hf", merge_lora=True)
    assert_merges(run, peft.PeftModel.from_pretrained(from_pretrained(base), tmp_path / "adapter"), base=base)
    assert (
        "cannot be compared" in caplog.text and "quantization_config" not in (tmp_path / "ours/config.json").read_text()
    )


def test_a_base_that_is_nowhere_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shardckpt.save(with_lora(tiny_gpt2()), run, trainable_only=True)
    with pytest.raises(shardckpt.NotFoundError, match="does not exist"):
        shardckpt.convert(run, tmp_path / "out", to="hf", merge_lora=True, base=str(tmp_path / "base"))
    with pytest.raises(shardckpt.NotFoundError, match="no folder here, and could not be had from the Hub"):
        shardckpt.convert(run, tmp_path / "out", to="hf", merge_lora=True, base="not--valid")


def test_a_head_that_got_its_own_copy_is_untied_and_the_other_ties_hold(tmp_path, run):
    sizes = dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 1)
    kind = transformers.BartForConditionalGeneration
    base = kind(transformers.BartConfig(vocab_size=50, d_model=8, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes))
    model = peft.get_peft_model(base, lora("q_proj", modules_to_save=["lm_head"]))
    base.lm_head.modules_to_save["default"].weight.data += 1
    shardckpt.save(model, run)
    shardckpt.convert(run, tmp_path / "out", to="hf", merge_lora=True)
    assert_same(frozen(kind.from_pretrained(tmp_path / "out")), frozen(model.merge_and_unload()))


@pytest.mark.parametrize(
    "arrange, key",
    [
        (lambda actor, critic: {"actor": actor, "critic": critic}, "critic"),
        (lambda actor, critic: {"model": actor, "critic": critic}, "critic"),
        (lambda actor, critic: nn.ModuleDict({"actor": actor, "critic": critic}), "model.critic"),
    ],
)
def test_only_picks_the_model_to_merge(run, assert_merges, arrange, key):
    actor, critic = (peft.get_peft_model(tiny_llama(), lora(target)) for target in ("q_proj", "v_proj"))
    shardckpt.save(arrange(actor, critic), run)
    assert_merges(run, critic, only=[key])


def test_only_still_picks_among_the_merged_weights(tmp_path, run):
    shardckpt.save(model := peft.get_peft_model(tiny_llama(), lora("q_proj")), run)
    shardckpt.convert(run, tmp_path / "part.pt", merge_lora=True, only=["*.q_proj.weight"])
    merged = {name: x for name, x in frozen(model.merge_and_unload()).items() if "q_proj" in name}
    assert_same(dict(torch.load(tmp_path / "part.pt")["model"]), merged)
