"""An export opens with its own library, tokenizer and code included."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.files import names
from support.language_models import logits, tiny_gpt2, with_lora

import shardckpt

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from support.trainers import train  # noqa: E402


def size_of_tokenizer(folder):
    return len(transformers.AutoTokenizer.from_pretrained(folder))


@pytest.fixture
def base(tmp_path):
    tiny_gpt2().save_pretrained(folder := tmp_path / "base")
    transformers.ByT5Tokenizer(extra_ids=1).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "train.json").write_text("private")
    return folder


def test_a_cast_has_the_tokenizer_and_the_processor_and_nothing_private(base, tmp_path):
    assert shardckpt.convert(base, tmp_path / "cast", to="hf", dtype="bf16").left_out == ("train.json",)
    assert set(names(base)) - set(names(tmp_path / "cast")) == {"train.json"}


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_merge_takes_the_adapters_tokenizer_or_else_the_bases(base, tmp_path, has_its_own):
    with_lora(tiny_gpt2()).save_pretrained(adapter := tmp_path / "adapter")
    if has_its_own:
        transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(adapter)
    shardckpt.convert(adapter, merged := tmp_path / "merged", to="hf", merge_lora=True, base=base)
    assert size_of_tokenizer(merged) == size_of_tokenizer(adapter if has_its_own else base)
    assert (merged / "preprocessor_config.json").exists()


@pytest.mark.parametrize("options", [{"to": "peft"}, {"to": "hf", "merge_lora": True}])
def test_a_trainers_tokenizer_comes_along_unless_it_is_damaged(run, tmp_path, options):
    train(run, stop=2, lora=True, own={"processing_class": (tokenizer := transformers.ByT5Tokenizer())})
    assert size_of_tokenizer(shardckpt.convert(run, tmp_path / "out", **options).path) == len(tokenizer)
    (run / "checkpoint-2/added_tokens.json").write_text("{}")
    with pytest.raises(shardckpt.DamagedError, match="added_tokens.json"):
        shardckpt.convert(run, tmp_path / "no", **options)


def test_a_models_own_code_comes_along_with_what_it_imports(base, run, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (base / "helper.py").write_text("from transformers import GPT2LMHeadModel as Base\n")
    (base / "own.py").write_text("from .helper import Base\n\nclass Own(Base):\n    pass\n")
    (base / "train.py").write_text("secret = 1\n")
    config = {**json.loads((base / "config.json").read_text()), "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (base / "config.json").write_text(json.dumps(config))

    def opened(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

    shardckpt.save(model := opened(base), run)
    for source, out in ((run, tmp_path / "from_a_run"), (base, tmp_path / "from_a_folder")):
        shardckpt.convert(source, out, to="hf")
        assert sorted(file.name for file in out.glob("*.py")) == ["helper.py", "own.py"]
        assert type(opened(out)).__name__ == "Own" and logits(opened(out)).equal(logits(model))


def change_of(model):
    base = tiny_gpt2().state_dict()
    return torch.cat(
        [(weight - base[name]).flatten() for name, weight in model.merge_and_unload().state_dict().items()]
    )


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "target_modules": ["c_attn", "c_fc", "wpe"], "rank_pattern": {"c_fc": 3}}]
)
def test_the_average_of_adapters_is_the_mean_of_their_changes(tmp_path, options):
    runs, changes = [tmp_path / str(seed) for seed in range(3)], []
    for seed, run in enumerate(runs):
        shardckpt.save(model := with_lora(tiny_gpt2(), seed, **options), run, trainable_only=True)
        changes.append(change_of(model))
    shardckpt.average(runs, tmp_path / "mean", to="peft")
    torch.testing.assert_close(
        change_of(peft.PeftModel.from_pretrained(tiny_gpt2(), tmp_path / "mean")), sum(changes) / 3
    )
    with pytest.raises(shardckpt.UnsupportedError, match="Pass --to peft"):
        shardckpt.average(runs, tmp_path / "mean.safetensors")


@pytest.mark.parametrize("first, second", [({"use_dora": True},) * 2, ({"lora_alpha": 1}, {"lora_alpha": 2})])
def test_adapters_without_such_a_mean_are_refused(tmp_path, first, second):
    runs = [
        shardckpt.save(with_lora(tiny_gpt2(), at, **each), tmp_path / str(at)).path
        for at, each in enumerate((first, second))
    ]
    with pytest.raises(shardckpt.ShardckptError, match="--merge-lora"):
        shardckpt.average(runs, tmp_path / "mean", to="peft")


def test_an_adapter_with_added_tokens_and_a_copied_embedding_loads(base, run, tmp_path):
    def make(seed):
        model = transformers.AutoModelForCausalLM.from_pretrained(base, tie_word_embeddings=False)
        torch.manual_seed(0)
        model.lm_head.reset_parameters()
        model.resize_token_embeddings(60, mean_resizing=False)
        return with_lora(model, seed, modules_to_save=["wte"])

    (trained := make(1)).transformer.wte.modules_to_save.default.weight.data += 1
    trained.save_pretrained(tmp_path / "adapter")
    shardckpt.convert(tmp_path / "adapter", run)
    shardckpt.load(fresh := make(2), run)
    assert logits(fresh).equal(logits(trained))


def test_an_average_does_not_pass_off_the_last_sources_dense_layer_as_a_mean(base, tmp_path):
    (base / "2_Dense").mkdir()
    save_file({"weight": torch.ones(2)}, base / "2_Dense" / "model.safetensors")
    with pytest.raises(shardckpt.UnsupportedError, match="2_Dense"):
        shardckpt.average([base, base], tmp_path / "mean", to="hf")
