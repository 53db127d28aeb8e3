"""Tensors as the pipeline sees them."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format.boxes import Box, Shape, cut, whole
from shardckpt.format.copies import MARKED, VALUES
from shardckpt.format.dtypes import DTYPES, ITEMSIZE
from shardckpt.format.values import Path, TensorLeaf
from shardckpt.host.buffers import ask_for_huge_pages, memory_at
from shardckpt.text import byte_size, shown

CPU = torch.device("cpu")
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class Holders(NamedTuple):
    """What is known of the other ranks that hold a tensor under the same path."""

    kind: str = VALUES  # what their copies are, should they differ
    replica_group: int | None = None  # ranks with the same number are replicas, as a framework has declared
    copy: int = 0  # ranks with the same number make up one whole tensor, where a framework says which
    are_unrelated: bool = False  # so that nothing is compared


UNRELATED = Holders(MARKED, are_unrelated=True)


class Pace(IntEnum):
    """When a tensor changes. Each pace gets its own shards."""

    ANY_TIME = 0
    OPTIMIZER_STEP = 1
    FROZEN = 2


class Form(NamedTuple):
    """All there is to say about a held tensor, but for its data. Tensors that are alike can share one."""

    dtype: str
    shape: Shape
    boxes: tuple[Box, ...]  # those that this process has
    is_split: bool = False
    holders: Holders = Holders()
    pace: Pace = Pace.ANY_TIME
    device: torch.device = CPU
    is_trainable: bool = False


class Held(TensorLeaf):
    """A logical tensor, and the boxes of it that this process has."""

    __slots__ = ("form", "data", "wrapper")

    def __init__(self, form: Form, data: tuple[Any, ...]) -> None:
        self.dtype = form.dtype
        self.shape = form.shape
        self.form = form
        self.data = data  # for each box, a torch.Tensor of its size, or a lazy tensor of the whole shape
        self.wrapper: torch.Tensor | None = None  # it counts its changes apart from the tensor that it wraps

    @property
    def parts(self) -> Iterator[tuple[Box, Any]]:
        return zip(self.form.boxes, self.data, strict=True)


class Request(NamedTuple):
    """Asks for a box of `tensor` in `out`, which has the box's size and any dtype, strides and device."""

    tensor: Any
    box: Box
    out: torch.Tensor


def torch_dtype(name: str) -> torch.dtype:
    if name not in TORCH_DTYPES:
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}. Upgrade torch.")
    return TORCH_DTYPES[name]


def allocate(dtype: str, shape: Shape, device: torch.device | str = "cpu", axes: Shape | None = None) -> torch.Tensor:
    """`axes` is their order in memory, from the slowest to the fastest."""
    try:
        if axes:
            new = torch.empty_permuted(shape, axes, dtype=torch_dtype(dtype), device=device)
        else:
            new = torch.empty(shape, dtype=torch_dtype(dtype), device=device)
    except NotImplementedError as error:  # deterministic mode fills new tensors, and has no kernel for some dtypes
        raise UnsupportedError(f"torch cannot make a {dtype} tensor on {device}: {error}") from error
    except RuntimeError as error:
        size = byte_size(whole(shape).volume * ITEMSIZE[dtype])
        raise UnsupportedError(f"There is no memory on {device} for a tensor of {size}.") from error
    if new.is_cpu:
        ask_for_huge_pages(new.data_ptr(), new.nbytes)
    return new


def tensor_in(memory: memoryview, offset: int, dtype: str, shape: Shape) -> torch.Tensor:
    count = whole(shape).volume
    return torch.frombuffer(memory, dtype=torch_dtype(dtype), count=count, offset=offset).view(shape)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller keeps alive."""
    return memory_at(tensor.data_ptr(), tensor.nbytes) if tensor.numel() else memoryview(bytearray())


def slabs(tensor: torch.Tensor, most_bytes: int) -> Iterator[tuple[Box, torch.Tensor]]:
    box = whole(tuple(tensor.shape))
    for slab in cut(box, most_bytes // tensor.element_size()):
        yield slab, tensor[slab.slices_in(box)]


def extent_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of its first element, and that just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + ((last + 1) * tensor.element_size() if tensor.numel() else 0)


def tell_autograd(filled: Iterable[Request]) -> None:
    """Reads go around autograd, which must learn that these tensors have changed."""
    torch.autograd.graph.increment_version([request.out for request in filled if not request.out.is_inference()])


def _lacks_memory(tensor: torch.Tensor) -> bool:
    is_addressed = (tensor.is_cpu or tensor.is_cuda) and tensor.numel() > 0
    return is_addressed and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size()


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether it wraps other tensors, so that only torch's operations reach its values."""
    if type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH or not _lacks_memory(tensor):
        return False
    return tensor.untyped_storage().nbytes() > 0  # a wrapper's storage has a size and no memory; a freed one neither


def tensors_inside(wrapper: torch.Tensor) -> list[torch.Tensor]:
    return [value for value in vars(wrapper).values() if isinstance(value, torch.Tensor) and value is not wrapper]


def _is_freed(tensor: torch.Tensor) -> bool:
    if not is_opaque(tensor):
        return _lacks_memory(tensor)
    inner = tensors_inside(tensor)
    return bool(inner) and all(each.layout is torch.strided and _is_freed(each) for each in inner)


def require_memory(tensor: torch.Tensor, path: Path) -> None:
    if _is_freed(tensor):
        raise UsageError(f"{shown(path)} has no memory. If its storage was freed to offload it, bring it back first.")


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are the bytes at its address, in order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or is_opaque(tensor))


def as_bits(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tensors of one dtype as integers, which have kernels for everything and keep every bit."""
    bits = SAME_SIZE_INTEGERS.get(a.element_size())
    if bits in (None, a.dtype) or a.dtype != b.dtype:
        return a, b
    if any(side.is_conj() or side.is_neg() or is_opaque(side) for side in (a, b)):
        return a, b
    return a.view(bits), b.view(bits)


def copy_bits(to: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():  # the one mode in which every kind of tensor may be written
        to, source = as_bits(to, source)
        to.copy_(source)


FLOATS = ("float16", "bfloat16", "float32", "float64")
_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def float_name(dtype: object, option: str) -> str:
    """The name of a dtype that a caller has asked floating tensors to be cast to."""
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in FLOATS:
        raise UsageError(f"{option} is one of {', '.join(FLOATS)}, not {name!r}.")
    return name
