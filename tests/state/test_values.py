"""Plain values and tensors of every kind survive a save, or are refused before any write."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import shards
from support.trees import assert_same
from support.values import VALUES
from torch.testing._internal.two_tensor import TwoTensor

import shardckpt

ALL_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


def through_a_checkpoint(tree, run, **options):
    shardckpt.save(tree, run, **options)
    return shardckpt.read(run)


def test_types_and_values_survive(run):
    found = through_a_checkpoint(VALUES, run)
    assert_same(found, VALUES)
    assert list(found) == list(VALUES)
    assert (found["default"].default_factory, found["deque"].maxlen) == (list, 5)


def test_load_writes_plain_values_back_into_the_dict(run):
    shardckpt.save(VALUES, run)
    target = dict.fromkeys(VALUES)
    shardckpt.load(target, run)
    assert_same(target, VALUES)


def test_a_list_is_refilled_in_place_for_those_who_hold_it(run):
    shardckpt.save({"history": [1, 2, 3]}, run)
    history = []
    shardckpt.load({"history": history}, run)
    assert history == [1, 2, 3]


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
trees = st.recursive(
    scalars | st.sets(scalars, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars | st.tuples(scalars), inner),
    max_leaves=15,
)


@settings(max_examples=60)
@given(tree=trees)
def test_any_plain_tree_survives(tmp_path_factory, tree):
    assert_same(through_a_checkpoint({"x": tree}, tmp_path_factory.mktemp("run")), {"x": tree})


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_is_bit_exact_or_refused_by_key(run, dtype, compress):
    raw = torch.randint(0, 2 if dtype is torch.bool else 256, (3, 32), dtype=torch.uint8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantized = str(dtype).startswith("torch.q")
        tensor = torch.quantize_per_tensor(raw.float(), 0.5, 1, dtype) if quantized else raw.view(dtype)
    opaque = "bits" in str(dtype) or str(dtype).endswith(("4x2", "2x4", *(f"int{n}" for n in range(1, 8))))
    if opaque:
        with pytest.raises(shardckpt.UnsupportedError, match="odd"):
            shardckpt.save({"odd": tensor}, run)
        assert not run.exists()
    else:
        assert_same(through_a_checkpoint({"t": tensor}, run, compress=compress)["t"], tensor)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs a newer torch")
def test_a_dtype_that_deterministic_mode_cannot_make_is_not_blamed_on_memory(run):
    shardckpt.save({"t": torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, run)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(shardckpt.UnsupportedError, match="float4_e2m1fn_x2 .*deterministic"):
            shardckpt.read(run)
    finally:
        torch.use_deterministic_algorithms(False)


def test_odd_shapes_and_layouts(run):
    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    tree = {
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 4),
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc((1, 1)),
        "per channel": torch.quantize_per_channel(
            dense, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8
        ),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
    }
    assert_same(through_a_checkpoint(tree, run), tree)


def test_views_store_only_their_elements(run):
    buffer = torch.randn(4_000_000)
    tree = {
        "head": buffer[:100],
        "strided": buffer[5::40_000],
        "transposed": buffer[:600].view(20, 30).T,
        "expanded": buffer[:5].expand(3, 5),
        "channels last": buffer[:120].view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    }
    assert_same(through_a_checkpoint(tree, run), tree)
    assert sum(file.stat().st_size for file in shards(next(run.iterdir()))) < 10_000


def test_loading_fills_views_without_touching_their_neighbours(run):
    saved = torch.randn(4, 3)
    shardckpt.save({"t": saved}, run)
    buffer = torch.zeros(3, 8)
    shardckpt.load({"t": buffer[:, ::2].T}, run)
    assert torch.equal(buffer[:, ::2].T, saved) and not buffer[:, 1::2].any()


def test_a_tensor_larger_than_a_shard_is_cut_and_joined(run, small_shards):
    tree = {"wide rows": torch.randn(2, 100_000), "many rows": torch.randn(999, 7, 31), "flat": torch.randn(200_001)}
    assert_same(through_a_checkpoint(tree, run), tree)
    assert max(file.stat().st_size for file in shards(next(run.iterdir()))) <= 260 << 10


def test_a_subclass_returns_into_a_live_one(run):
    saved = TwoTensor(torch.randn(3), torch.randn(3))
    shardckpt.save({"t": saved}, run)
    target = TwoTensor(torch.zeros(3), torch.zeros(3))
    shardckpt.load({"t": target}, run)
    assert_same([target.a, target.b], [saved.a, saved.b])


class Plain(torch.Tensor):
    pass


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        object,
        lambda: print,
        lambda: torch.ones(2).as_subclass(Plain),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        lambda: np.array([object()]),
        lambda: "\ud800",
        lambda: {torch.ones(1): 1},
        looped,
    ],
)
def test_what_cannot_be_saved_is_named_before_any_write(run, make):
    with pytest.raises(shardckpt.ShardckptError, match=r"outer\.inner"):
        shardckpt.save({"fine": torch.ones(3), "outer": {"inner": make()}}, run)
    assert not run.exists()
