"""Compares trees bit for bit, and makes small ones."""

import copy
from collections import deque

import numpy as np
import torch


def bits(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().clone(memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8) if dense.numel() else torch.empty(0)


def assert_same(found, expected, path="", exact_types=True):
    if isinstance(expected, torch.Tensor):
        assert isinstance(found, torch.Tensor), path
        assert (found.dtype, found.shape, found.layout) == (expected.dtype, expected.shape, expected.layout), path
        if expected.is_quantized:
            assert torch.equal(found, expected) and found.qscheme() == expected.qscheme(), path
        else:
            assert torch.equal(bits(found.to_dense()), bits(expected.to_dense())), path
        return
    assert type(found) is type(expected) or not exact_types, f"{path}: {type(found)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}/{key}", exact_types)
    elif isinstance(expected, list | tuple | deque):
        assert len(found) == len(expected), path
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}/{at}", exact_types)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), path
    else:
        assert found == expected or repr(found) == repr(expected) == "nan", f"{path}: {found!r} != {expected!r}"


def frozen(stateful):
    return copy.deepcopy(stateful.state_dict())


def tensors(seed, count=3, elements=50_000):
    generator = torch.Generator().manual_seed(seed)
    return {f"t{at}": torch.randn(elements, generator=generator) for at in range(count)}


def blank(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def network(seed=0):
    torch.manual_seed(seed)
    nn = torch.nn
    return nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Dropout(0.3), nn.Linear(10, 2))


def take_step(model, optimizer):
    optimizer.zero_grad()
    parameter = next(model.parameters())
    model(torch.randn(4, 6).to(parameter)).square().mean().backward()
    optimizer.step()


def training_state(seed=0, steps=2, device="cpu"):
    model = network(seed).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        take_step(model, optimizer)
    return {"model": model, "optimizer": optimizer}


def state_dicts(state):
    return {name: frozen(item) for name, item in state.items()}


def mixed(seed=0, device="cpu"):
    """Tensors of many kinds, which fit a shard of 256 KiB together."""
    torch.manual_seed(seed)
    with torch.device(device):
        patterns = torch.arange(-(2**15), 2**15, 7).short().roll(seed)  # with NaNs of many payloads
        state = {f"small{at}": torch.randn(at) for at in range(200)}
        state.update(bf16=patterns.view(torch.bfloat16), fp16=patterns.clone().view(torch.float16), flags=patterns > 0)
        a, b, c = (torch.randn(5, 3, dtype=torch.cdouble) for _ in range(3))
        state.update(complex=a, conjugate=b.conj(), negated=c.conj().imag, scalar=torch.tensor(3 + seed))
        return {**state, "strided": torch.randn(9, 7).T, "one of a column": torch.randn(3, 5)[1:2, 2]}
