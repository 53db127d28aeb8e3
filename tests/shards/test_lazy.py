"""Lazy tensors are filled on our threads, whatever mode the caller's is in."""

import pytest
import torch
from safetensors.torch import load_file

import shardckpt


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_cast_is_exported_in_any_mode(tmp_path, mode):
    weights = {"large": torch.rand(600, 600), "other": torch.rand(600, 600), "small": torch.rand(3)}
    torch.save(weights, tmp_path / "in.pt")
    with mode():
        shardckpt.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", dtype="bf16")
    expected = {name: tensor.bfloat16() for name, tensor in weights.items()}
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, rtol=0, atol=0)
