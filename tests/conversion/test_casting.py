"""--dtype: what it leaves alone, and overflow."""

import pytest
import torch
from safetensors.torch import load_file
from support.language_models import logits, saved_weights, tiny_llama
from support.trees import assert_same

import shardckpt


def test_an_overflow_is_refused_and_an_infinity_is_not(tmp_path, run):
    shardckpt.save({"mask": torch.tensor([1, -torch.inf]), "large": torch.tensor([torch.nan, 1e5])}, run)
    shardckpt.convert(run, tmp_path / "wide.safetensors", dtype="bf16")
    with pytest.raises(shardckpt.MismatchError, match="large overflows float16, in which 100000"):
        shardckpt.convert(run, tmp_path / "narrow.safetensors", dtype="fp16")
    assert not list(tmp_path.glob("*narrow*"))


def test_the_scales_of_quantized_layers_stay(tmp_path, run):
    values = torch.rand(4, 4)
    quantized = {
        "fp8.weight": values.to(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": values + 1,
        "int8.weight": values.to(torch.int8),
        "int8.SCB": values + 2,
        "gptq.qweight": values.int(),
        "gptq.scales": values + 3,
    }
    plain = {"int8.bias": values + 4, "norm.weight": values + 5}
    shardckpt.save({"model": {**quantized, **plain, "norm.count": torch.tensor(3)}}, run)
    shardckpt.convert(run, tmp_path / "out.safetensors", dtype="bf16")
    cast = {name: tensor.bfloat16() for name, tensor in plain.items()}
    assert_same(load_file(tmp_path / "out.safetensors"), {**quantized, **cast, "norm.count": torch.tensor(3)})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_storage": torch.bfloat16}])
def test_a_4_bit_model_exports_as_save_pretrained_writes_it_and_survives_a_cast(tmp_path, run, options, caplog):
    pytest.importorskip("bitsandbytes")
    transformers = pytest.importorskip("transformers")
    load = transformers.AutoModelForCausalLM.from_pretrained
    tiny_llama().save_pretrained(tmp_path / "base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = load(tmp_path / "base", quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path / "stock")
    shardckpt.save(model, run)
    stock = saved_weights(tmp_path / "stock")
    halved = {name: tensor if "_proj" in name else tensor.half() for name, tensor in stock.items()}
    for source in (run, tmp_path / "stock"):
        for dtype, expected in ((None, stock), ("fp16", halved)):
            shardckpt.convert(source, tmp_path / "out", to="hf", dtype=dtype, force=True)
            assert_same(saved_weights(tmp_path / "out"), expected)
    assert torch.allclose(logits(load(tmp_path / "out", device_map="cpu")).float(), logits(model), atol=0.005)
    assert not [record for record in caplog.records if record.name == "shardckpt"]
