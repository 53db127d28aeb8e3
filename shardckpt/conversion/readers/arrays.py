"""Shows the NumPy arrays of a tree as tensors, so that their elements can be compared."""

from typing import Any

import numpy as np
import torch

from shardckpt.conversion.tensors import InMemory
from shardckpt.format.boxes import Box, Shape, checked_shape, row_major, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import parsing
from shardckpt.format.trees import map_leaves
from shardckpt.format.values import Path, Tagged, TensorLeaf
from shardckpt.host.tensors import copy_bits, torch_dtype
from shardckpt.shards.lazy import Computed, read_box
from shardckpt.state.values.leaves import numpy_dtype
from shardckpt.text import shown


class _Array(Computed):
    def __init__(self, dtype: str, shape: Shape, data: TensorLeaf) -> None:
        super().__init__(dtype, shape)
        self._data = data
        if data.shape != (self.nbytes,):
            raise ValueError("its bytes do not fit its shape")

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        start, stop = (at * ITEMSIZE[self.dtype] for at in box.flat_range_in(whole(self.shape)))
        flat = read_box(self._data, Box((start,), (stop - start,))).view(torch_dtype(self.dtype))
        copy_bits(out, flat.as_strided(box.size, row_major(self.shape)))


def arrays_as_tensors(tree: Any) -> Any:
    """Arrays of a type that torch lacks, such as text, stay as they are."""

    def change(leaf: Any, path: Path) -> Any:
        if type(leaf) is not Tagged or leaf.kind != "ndarray":
            return leaf
        with parsing(f"The array {shown(path)}"):
            name, shape, data = leaf.value
            dtype = numpy_dtype(name)
            if dtype.name not in ITEMSIZE or not dtype.isnative:
                return leaf
            if isinstance(data, bytes):
                data = InMemory(torch.from_numpy(np.frombuffer(data, np.uint8).copy()))
            return _Array(dtype.name, checked_shape(shape), data)

    return map_leaves(tree, change)
