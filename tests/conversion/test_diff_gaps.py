"""diff's counts and gaps, against subtracting in float64."""

import math

import pytest
import torch
from safetensors.torch import save_file

import shardckpt
from shardckpt.conversion import gaps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64])
def test_they_are_those_of_a_subtraction(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(gaps, "_BATCH_BYTES", 1 << 16)
    monkeypatch.setattr(gaps, "_STEP_ELEMENTS", 1000)
    first = {f"layer {at}": (100 * torch.randn(rows, 77)).to(dtype) for at, rows in enumerate((1, 900, 3, 2000))}
    second = {
        name: x.where(torch.rand(x.shape) < 0.9, (100 * torch.randn(x.shape)).to(dtype)) for name, x in first.items()
    }
    shardckpt.save(first, tmp_path / "run")
    save_file(second, tmp_path / "second.safetensors")
    found = {
        each.key: (each.changed, each.max_abs)
        for each in shardckpt.diff(tmp_path / "run", tmp_path / "second.safetensors")
    }
    apart = {name: (first[name].double() - second[name].double()).abs() for name in first}
    assert found == {name: (int(gap.count_nonzero()), float(gap.max())) for name, gap in apart.items() if gap.any()}


@pytest.mark.parametrize(
    ("first", "second", "changed", "largest"),
    [
        ([math.inf, math.nan, 1], [math.inf, math.nan, 3], 1, 2),
        ([3e38, 0], [-3e38, 0], 1, 6e38),
        ([0.0, 1], [-0.0, 1], 1, 0),
        ([1, 1], [math.nan, 9], 2, math.nan),
    ],
)
def test_values_that_float32_cannot_subtract(tmp_path, first, second, changed, largest):
    for name, values in (("a", first), ("b", second)):
        shardckpt.save({"x": torch.tensor(values, dtype=torch.float32)}, tmp_path / name)
    (found,) = shardckpt.diff(tmp_path / "a", tmp_path / "b")
    assert (found.changed, found.max_abs) == (changed, pytest.approx(largest, nan_ok=True))


@pytest.mark.parametrize("compress", [False, True])
def test_only_tensors_whose_digests_differ_are_read(run, compress):
    state, totals = {name: torch.rand(1 << 18) for name in "abc"}, []
    shardckpt.save(state, run, step=1, compress=compress)
    state["b"][12345] += 1
    shardckpt.save(state, run, step=2, compress=compress)
    found = shardckpt.diff(run, run, step=(1, 2), progress=lambda _, total: totals.append(total))
    assert [(each.key, each.changed) for each in found] == [("b", 1)] and set(totals) == {state["b"].nbytes}
