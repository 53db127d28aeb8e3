"""--to hf: finding the model, checking its names, and following what it was loaded with."""

import json
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.language_models import logits, saved_weights, tiny_gpt2, tiny_mixtral
from support.trees import assert_same, frozen
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardckpt

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oldest
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def stock(tmp_path):
    tiny_mixtral().save_pretrained(tmp_path / "stock")
    return tmp_path / "stock"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def moments(state):
    return {f"state.{name}.exp_avg": tensor + 1 for name, tensor in state.items()}


LAYOUTS = {
    "compiled": (lambda state: {"model": prefixed("module._orig_mod.", state), "epoch": 1}, ("epoch",)),
    "layers wrapped": (
        lambda state: {
            name.replace("layers.0.", "layers.0._checkpoint_wrapped_module."): x for name, x in state.items()
        },
        (),
    ),
    "lightning": (
        lambda state: {"state_dict": {**prefixed("model.", state), "loss.weight": torch.ones(1)}},
        ("state_dict.loss.weight",),
    ),
    "deep": (lambda state: {"a": [{"net": prefixed("lm.", state)}], "seen": torch.ones(1)}, ("seen",)),
    "beside an average": (lambda state: {"ema": frozen(tiny_mixtral(1)), "model": state}, ("ema",)),
    "torchtitan": (
        lambda state: {**state, "optimizer": moments(state), "train_state": {"step": torch.tensor(3)}},
        ("optimizer", "train_state"),
    ),
    "flat moments": (
        lambda state: {**state, "optimizer.state.0.exp_avg": torch.ones(1), "v.lm_head.weight": torch.ones(1)},
        ("optimizer.state.0.exp_avg", "v.lm_head.weight"),
    ),
    "pickled": (lambda _: {"net": tiny_mixtral()}, ()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_is_found_in_any_layout(tmp_path, stock, out, layout):
    arrange, left_out = LAYOUTS[layout]
    torch.save(arrange(dict(frozen(tiny_mixtral()))), tmp_path / "in.pt")
    assert shardckpt.convert(tmp_path / "in.pt", out, to="hf", config=stock / "config.json").left_out == left_out
    assert_same(saved_weights(out), saved_weights(stock))


def test_dcp_loses_ties_and_a_bare_config_names_no_class(tmp_path, out):
    model = tiny_gpt2()
    model.config.save_pretrained(tmp_path / "config")
    weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    dcp.save({"app": {"model": copies, "optim": optimizer}}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    result = shardckpt.convert(tmp_path / "dcp", out, to="hf", config=tmp_path / "config/config.json")
    model.save_pretrained(tmp_path / "stock")
    assert_same(saved_weights(out), saved_weights(tmp_path / "stock"))
    assert result.left_out == ("app.optim",)
    assert json.loads((out / "config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]


def test_a_save_records_the_models_inside_a_module(run, stock, out):
    shardckpt.save(nn.ModuleDict({"policy": tiny_mixtral(), "reference": tiny_gpt2(), "head": nn.Linear(1, 1)}), run)
    with pytest.raises(shardckpt.UsageError, match="model.policy, model.reference.*--only"):
        shardckpt.convert(run, out, to="hf")
    shardckpt.convert(run, out, to="hf", only=["model.policy"])
    assert_same(saved_weights(out), saved_weights(stock))


def test_two_models_that_fit_are_not_guessed_between(tmp_path, stock, out):
    torch.save({"teacher": frozen(tiny_mixtral(1)), "student": frozen(tiny_mixtral())}, tmp_path / "in.pt")
    with pytest.raises(shardckpt.UsageError, match="teacher, student.*--only"):
        shardckpt.convert(tmp_path / "in.pt", out, to="hf", config=stock / "config.json")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: {name: x for name, x in state.items() if "q_proj" not in name}, "lacks .*q_proj.* at random"),
        (lambda state: {name.replace("self_attn", "attention"): x for name, x in state.items()}, "It has .*attention"),
        (lambda state: {**state, "model.norm.weight": torch.ones(3)}, r"norm.weight is \(3,\) and not \(16,\)"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, stock, out, change, message):
    torch.save(change(frozen(tiny_mixtral())), tmp_path / "in.pt")
    with pytest.raises(shardckpt.MismatchError, match=message):
        shardckpt.convert(tmp_path / "in.pt", out, to="hf", config=stock / "config.json")
    assert not out.exists()


def test_a_changed_model_is_written_as_save_pretrained_does_unless_it_lacks_weights(tmp_path, run, out, caplog):
    model = tiny_mixtral()
    model.value_head = nn.Linear(16, 1)
    model.save_pretrained(tmp_path / "stock")
    shardckpt.save(model, run)
    shardckpt.convert(run, out, to="hf")
    assert_same(saved_weights(out), saved_weights(tmp_path / "stock"))
    assert "no place for value_head.weight" in caplog.text

    model.model.norm = nn.Identity()
    shardckpt.save(model, run)
    with pytest.raises(shardckpt.MismatchError, match="lacks model.norm.weight, which from_pretrained would fill"):
        shardckpt.convert(run, tmp_path / "incomplete", to="hf")


def test_the_base_models_config_serves_for_another_head(tmp_path, stock, out, caplog):
    model = transformers.MixtralForSequenceClassification(tiny_mixtral().config)
    torch.save(model.state_dict(), tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", out, to="hf", config=stock / "config.json")
    assert_same(frozen(transformers.AutoModelForSequenceClassification.from_pretrained(out)), frozen(model))
    assert "those of a MixtralForSequenceClassification" in caplog.text


def test_the_names_that_a_model_was_loaded_from_are_written_again(tmp_path, run, out):
    config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.BertModel(config)
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    model.save_pretrained(tmp_path / "old", state_dict=old)
    model = transformers.BertModel.from_pretrained(tmp_path / "old")
    model.save_pretrained(tmp_path / "stock")
    shardckpt.save(model, run)
    for source in (run, tmp_path / "old"):
        shardckpt.convert(source, out, to="hf", force=True)
        assert_same(saved_weights(out), saved_weights(tmp_path / "stock"))


def test_code_that_a_config_names_is_never_run(tmp_path, stock, out, caplog, monkeypatch):
    (stock / "own.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(stock)
    config = json.loads((stock / "config.json").read_text())
    config.update(auto_map={"AutoModel": "own.Own", "AutoConfig": "own.Config"}, attn_implementation="own/kernel")
    for name, is_checked in (("MixtralForCausalLM", True), ("Own", False), ("pipeline", False)):
        caplog.clear()
        (stock / "config.json").write_text(json.dumps({**config, "architectures": [name]}))
        assert shardckpt.convert(stock, out, to="hf", force=True).left_out == ()
        assert_same(saved_weights(out), saved_weights(stock))
        assert (out / "own.py").exists() and ("names were not checked" in caplog.text) != is_checked
    (stock / "own.py").unlink()
    assert shardckpt.convert(stock, out, to="hf", force=True).left_out == ("own.py",) and "Copy own.py" in caplog.text


def test_without_transformers_it_says_what_was_not_checked(tmp_path, out, caplog, monkeypatch):
    model = tiny_gpt2()
    model.config.save_pretrained(tmp_path)
    optimizer = {"state": {0: {"exp_avg": torch.ones(1)}}, "param_groups": [{"params": [0]}]}
    torch.save({"app": {"model": prefixed("module.", model.state_dict()), "optim": optimizer}}, tmp_path / "in.pt")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        result = shardckpt.convert(tmp_path / "in.pt", out, to="hf", config=tmp_path / "config.json")
    assert "not checked" in caplog.text and "transformers is not installed" in caplog.text
    assert result.left_out == ("app.optim",)
    assert_same(logits(from_pretrained(out)), logits(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_keeps_in_fp32_what_from_pretrained_does(tmp_path, out, dtype):
    kind = transformers.T5ForConditionalGeneration
    kind(transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)).save_pretrained(tmp_path / "t5")
    kind.from_pretrained(tmp_path / "t5", dtype=dtype).save_pretrained(tmp_path / "stock")
    shardckpt.convert(tmp_path / "t5", out, to="hf", dtype=dtype)
    assert_same(saved_weights(out), saved_weights(tmp_path / "stock"))
    assert len({tensor.dtype for tensor in saved_weights(out).values()}) == (2 if dtype is torch.float16 else 1)
    assert kind.from_pretrained(out, dtype="auto").dtype == dtype


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"n_layer": 10**12}, "n_layer is 1,000,000,000,000, and the limit"),
        ({"num_labels": 10**9}, "num_labels is 1,000,000,000, and the limit"),
        ({"n_layer": 99_999}, "far larger than the source's"),
    ],
)
def test_an_absurd_config_is_not_built_to_its_end(tmp_path, out, caplog, change, reason):
    (model := tiny_gpt2()).save_pretrained(tmp_path / "stock")
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | change))
    shardckpt.convert(tmp_path / "stock", out, to="hf", config=tmp_path / "config.json")
    assert "were not checked" in caplog.text and reason in caplog.text
    assert_same(saved_weights(out), saved_weights(tmp_path / "stock"))
