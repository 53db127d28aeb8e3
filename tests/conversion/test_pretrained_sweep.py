"""--to hf equals save_pretrained in names, dtypes and bits, and that folder converts and loads back.

ALL_MODELS=1 takes every causal language model that can be built small, in place of a varied sample.
"""

import json
import os
import shutil

import pytest
from support.language_models import saved_weights
from support.small_models import randomized, small_model
from support.trees import assert_same, frozen

import shardckpt

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.oldest, pytest.mark.filterwarnings("ignore")]

SAMPLE = """
    GPTNeoXForCausalLM MixtralForCausalLM Qwen3MoeForCausalLM GptOssForCausalLM GraniteMoeForCausalLM BertLMHeadModel
    Gemma3ForConditionalGeneration LlavaForConditionalGeneration Qwen2VLForConditionalGeneration
    ViTForImageClassification T5ForConditionalGeneration MarianMTModel WhisperForConditionalGeneration
    Wav2Vec2ForCTC FalconH1ForCausalLM
""".split()
MORE = """
    Qwen2_5_VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration PaliGemmaForConditionalGeneration CLIPModel
    Mistral3ForConditionalGeneration Dinov2Model SwinForImageClassification ResNetForImageClassification SiglipModel
    BartForConditionalGeneration SwitchTransformersForConditionalGeneration
""".split()


def class_names():
    if not os.environ.get("ALL_MODELS"):
        return SAMPLE
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *SAMPLE, *MORE})


def settings(folder):
    """Less the class's name, which transformers 4 puts in the text model's part of some configs."""
    text = (folder / "config.json").read_text()
    return json.loads(text, object_hook=lambda part: {key: x for key, x in part.items() if key != "architectures"})


@pytest.mark.parametrize("name", class_names())
def test_an_export_is_what_save_pretrained_writes_and_loads_back(tmp_path, run, name, caplog):
    model, stock = small_model(name), tmp_path / "stock"
    if model is None:
        pytest.skip("it cannot be built small")
    try:
        model.save_pretrained(stock)
    except Exception as error:
        pytest.skip(f"save_pretrained itself fails: {error}")
    expected, state = saved_weights(stock), frozen(model)
    shardckpt.save(model, run)
    shardckpt.convert(run, tmp_path / "ours", to="hf")
    assert_same(saved_weights(tmp_path / "ours"), expected)
    assert_same(settings(tmp_path / "ours"), settings(stock))

    shardckpt.convert(stock, tmp_path / "again", to="hf")
    assert_same(saved_weights(tmp_path / "again"), expected)
    assert not [record.message for record in caplog.records if record.name == "shardckpt"]

    shardckpt.convert(stock, tmp_path / "imported")
    shardckpt.load(randomized(model, 1), tmp_path / "imported")
    saved = [name for name in state if name not in (model._keys_to_ignore_on_save or ())]
    assert_same(*({name: side[name] for name in saved} for side in (frozen(model), state)))
    shutil.rmtree(tmp_path)
