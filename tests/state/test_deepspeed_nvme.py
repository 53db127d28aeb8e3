"""ZeRO-Infinity's swap files. DeepSpeed's swappers are real, and plain reads and writes stand in for libaio.

With REAL_AIO=1 it is DeepSpeed's own extension, which needs libaio-dev and compiles for several minutes.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.parallel_engines import Parallel, continues_exactly
from support.ranks import on_ranks
from support.trees import assert_same

import shardckpt

pytest.importorskip("deepspeed")


class PlainHandle:
    def __init__(self, *_, **__):
        self.done = 0

    def async_pread(self, tensor, path, offset):
        data = Path(path).read_bytes()
        assert len(data) == tensor.nbytes, path
        tensor.detach().copy_(torch.frombuffer(bytearray(data), dtype=tensor.dtype))
        self.done += 1
        return 0

    def async_pwrite(self, tensor, path, offset):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(tensor.detach().view(torch.uint8).numpy().tobytes())
        self.done += 1
        return 0

    def wait(self):
        done, self.done = self.done, 0
        return done

    def new_cpu_locked_tensor(self, count, like):
        self.locked.append(tensor := torch.empty(count, dtype=like.dtype))
        return tensor

    locked = []

    def is_pinned(self, tensor):
        return any(tensor.untyped_storage().data_ptr() == each.data_ptr() for each in self.locked)

    def free_cpu_locked_tensor(self, tensor):
        return True


def on_nvme(root, kind, parameters, pipelined):
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if not os.environ.get("REAL_AIO"):
        AsyncIOBuilder.load = lambda *_, **__: SimpleNamespace(aio_handle=PlainHandle)
    place = {"device": "nvme", "nvme_path": str(root / "swap")}
    overlap = {"pipeline_read": True, "pipeline_write": True, "buffer_count": 16} if pipelined else {}
    zero = {"offload_optimizer": place | overlap, "sub_group_size": 100_000}
    if parameters:
        zero["offload_param"] = {**place, "max_in_cpu": 0, "buffer_size": 1_000_000}
    continues_exactly(kind, root, zero=zero, converts=False)
    assert list((root / "swap").rglob("exp_avg-*.swp")) and bool(list((root / "swap").rglob("*_param.*"))) == parameters
    in_memory = Parallel(kind, 2)
    shardckpt.resume(in_memory.engine, root / "live")
    shardckpt.save(in_memory.engine, root / "in-memory")
    swapped = Parallel(kind, 3, zero=zero)
    shardckpt.resume(swapped.engine, root / "in-memory")
    shardckpt.save_async(swapped.engine, root / "back").result()
    assert swapped.evaluate() == in_memory.evaluate()


@pytest.mark.slow
@pytest.mark.parametrize(
    "world, kind, parameters, pipelined", [(2, "zero3+wide", False, False), (1, "zero3+wide+bf16", True, True)]
)
def test_swapped_state_continues_exactly_and_moves_to_and_from_memory(tmp_path, world, kind, parameters, pipelined):
    on_ranks(world, on_nvme, tmp_path, kind, parameters, pipelined)
    for run in ("in-memory", "back"):
        for key in ("model", "optimizer"):
            assert_same(shardckpt.read(tmp_path / run)[key], shardckpt.read(tmp_path / "live")[key])
