"""The box arithmetic, against NumPy's indexing."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardckpt
from shardckpt.format.boxes import Box, cut, flat_boxes, intersect, tiles, whole
from shardckpt.shards.writing import packing

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@st.composite
def boxes_in(draw, shape):
    offset = tuple(draw(st.integers(0, extent - 1)) for extent in shape)
    return Box(offset, tuple(draw(st.integers(1, extent - start)) for start, extent in zip(offset, shape, strict=True)))


def elements(box, shape):
    slices = tuple(slice(start, start + size) for start, size in zip(*box, strict=True))
    return np.arange(int(np.prod(shape))).reshape(shape)[slices].reshape(-1).tolist()


@given(shapes, st.data())
def test_a_flat_range_is_a_few_boxes_in_order(shape, data):
    start, stop = sorted(data.draw(st.integers(0, whole(shape).volume)) for _ in range(2))
    boxes = list(flat_boxes(whole(shape), start, stop))
    assert [at for box in boxes for at in elements(box, shape)] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@given(shapes, st.data(), st.integers(1, 30))
def test_cutting_keeps_the_order_and_the_bound(shape, data, most):
    box = data.draw(boxes_in(shape))
    slabs = list(cut(box, most))
    assert [at for slab in slabs for at in elements(slab, shape)] == elements(box, shape)
    assert max(slab.volume for slab in slabs) <= most and tiles(slabs, box)


@given(shapes, st.data())
def test_intersection(shape, data):
    a, b = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    common = intersect(a, b)
    assert set(elements(common, shape) if common else ()) == set(elements(a, shape)) & set(elements(b, shape))


@given(st.lists(boxes_in((2, 3)), min_size=1, max_size=4))
def test_tiling_means_each_element_exactly_once(boxes):
    assert tiles(boxes, whole((2, 3))) == (sorted(at for box in boxes for at in elements(box, (2, 3))) == [*range(6)])


@settings(max_examples=40)
@given(box=boxes_in((70, 33, 41)), compress=st.booleans(), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_any_box_loads_across_chunks_and_shards(tmp_path_factory, box, compress, dtype):
    full, run = torch.arange(70 * 33 * 41.0).view(70, 33, 41), tmp_path_factory.mktemp("run")
    usual, packing.SHARD_BYTES = packing.SHARD_BYTES, 150_000
    try:
        shardckpt.save({"t": full}, run, compress=compress)
    finally:
        packing.SHARD_BYTES = usual
    part = shardckpt.sharded(torch.zeros(box.size, dtype=dtype), shape=full.shape, offset=box.offset)
    shardckpt.load({"t": part}, run)
    assert part.view(-1).tolist() == elements(box, full.shape)
