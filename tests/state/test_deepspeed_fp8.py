"""DeepSpeed's FP8 training, whose parameters are TorchAO's wrappers. Only the products stay in bf16, for the CPU."""

import pytest
import torch
from support.parallel_engines import Parallel, continues_exactly, convert_stock
from support.ranks import on_ranks
from support.setups import engine_from_a_file
from support.trees import assert_same
from torch import nn

import shardckpt

deepspeed = pytest.importorskip("deepspeed", minversion="0.20.4")
pytestmark = pytest.mark.slow
FP8 = {"quantization": {"torchao": {"fp8": {"enabled": True, "min_numel": 1, "module_name_patterns": ["*"]}}}}


def allow_fp8():
    from deepspeed.runtime.quantization import torchao
    from torchao.prototype.moe_training.config import Float8TrainingOpConfig
    from torchao.prototype.moe_training.tensor import Float8TrainingWeightWrapperTensor

    configure = torchao.configure_fp8
    torchao.configure_fp8 = lambda model, config, _: configure(model, config, "cuda")
    deepspeed.accelerator.get_accelerator().get_training_quantization_config = lambda _: Float8TrainingOpConfig
    Float8TrainingWeightWrapperTensor.__torch_function__ = torch._C._disabled_torch_function_impl
    return Float8TrainingWeightWrapperTensor


def with_fp8(root, kind):
    wrapper = allow_fp8()
    continues_exactly(kind, root, **FP8)
    (fp8 := Parallel(kind, 0, **FP8)).train(range(3))
    (plain := Parallel(kind, 0)).train(range(3))
    assert {type(each) for each in fp8.engine.module.parameters()} == {wrapper}
    shardckpt.save_async(fp8.engine, root / "fp8", overlap=True)
    expected = fp8.train(range(3, 6))
    shardckpt.save(plain.engine, root / "plain")
    assert_same(shardckpt.read(root / "fp8"), shardckpt.read(root / "plain"))
    for run, options in (("fp8", {}), ("converted", {}), ("plain", FP8)):
        shardckpt.resume((other := Parallel(kind, 1, **options)).engine, root / run)
        assert other.train(range(3, 6)) == expected, run


@pytest.mark.parametrize("kind", ["zero0+bf16+squares", "zero1+bf16+acc32", "zero2+bf16+robin+squares"])
def test_it_continues_exactly_and_swaps_checkpoints_with_bf16(tmp_path, kind):
    on_ranks(2, with_fp8, tmp_path, kind)


def save_fp8(root):
    allow_fp8()
    (run := Parallel("zero2+bf16", 0, **FP8)).train(range(3))
    shardckpt.save(run.engine, root)
    return run.evaluate()


def resume(root, kind, options):
    allow_fp8()
    shardckpt.resume((run := Parallel(kind, 1, **options)).engine, root)
    shardckpt.save(run.engine, root.with_name(kind))
    return run.evaluate()


@pytest.mark.parametrize(("kind", "options"), [("zero1+bf16", FP8), ("zero3+bf16", {})], ids=["fp8", "bf16"])
def test_it_loads_on_another_layout(tmp_path, kind, options):
    loss = on_ranks(2, save_fp8, tmp_path / "run")[0]
    assert on_ranks(3, resume, tmp_path / "run", kind, options) == [loss] * 3
    before, after = (shardckpt.read(tmp_path / name)["optimizer"]["state"] for name in ("run", kind))
    torch.testing.assert_close(before, after, atol=0, rtol=0)


def convert_frozen(root, options):
    """Of the frozen tensors, two differ, two are equal, and two are empty."""
    allow_fp8()
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    model.empty = nn.ParameterList([torch.zeros(0, 3), torch.zeros(0)]).requires_grad_(False)
    for layer in model[0], model[1]:
        nn.init.zeros_(layer.requires_grad_(False).bias)
    expected = {name: value.bfloat16() for name, value in model.state_dict().items()}
    config = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}, **options}
    engine = engine_from_a_file(config, model=model, optimizer=torch.optim.AdamW(model[2].parameters()))
    found = shardckpt.read(convert_stock(engine, root))["model"]
    torch.testing.assert_close(dict(found), expected, atol=0, rtol=0)
    assert found["0.bias"].data_ptr() != found["1.bias"].data_ptr()


@pytest.mark.parametrize("options", [FP8, {}], ids=["fp8", "bf16"])
def test_convert_does_not_believe_ties_between_tensors_without_an_address(tmp_path, options):
    on_ranks(1, convert_frozen, tmp_path, options)
