"""Each tool's way to save until durable, to start a background save, and to fill existing tensors."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import shardckpt
from bench.measure import MIB, make_durable
from bench.states import State, flat_tensors, size_of

Wait = Callable[[], object]


class Tool:
    name: str
    needs = "torch"
    only_loads = False  # its `save` only prepares the files, and is not measured

    def save(self, state: State, folder: Path) -> None:
        raise NotImplementedError

    def load(self, state: State, folder: Path) -> None:
        raise NotImplementedError

    def start(self, state: State, folder: Path) -> Wait:
        """Returns once training may change the state. The result waits until the save is done."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class RawWrites(Tool):
    """The disk's limit: as many bytes from one ready buffer, in 64 MiB files on 4 threads."""

    name = "raw O_DIRECT"
    threads, flags = 4, os.O_DIRECT

    def __init__(self) -> None:
        self._data = mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE)
        self._data.madvise(mmap.MADV_HUGEPAGE)
        self._data.write(os.urandom(64 * MIB))

    def save(self, state: State, folder: Path) -> None:
        def write(start: int) -> None:
            descriptor = os.open(folder / str(start), os.O_WRONLY | os.O_CREAT | self.flags)
            os.write(descriptor, memoryview(self._data)[: size - start])
            os.fsync(descriptor)
            os.close(descriptor)

        size = size_of(state) // 4096 * 4096
        folder.mkdir()
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(write, range(0, size, 64 * MIB)))
        make_durable(folder)

    def read(self, folder: Path) -> None:
        """Reads those files and uses nothing of them, 16 MiB at a time on 8 threads."""

        def read(file: Path, start: int) -> None:
            descriptor = os.open(file, os.O_RDONLY | self.flags)
            os.preadv(descriptor, [memoryview(self._data)[start : start + 16 * MIB]], start)
            os.close(descriptor)

        parts = [(file, start) for file in folder.iterdir() for start in range(0, file.stat().st_size, 16 * MIB)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(read, *zip(*parts, strict=True)))


class RawRamWrites(RawWrites):
    """A RAM disk's limit, which is that of the cores that copy into it."""

    name = "raw writes on 16 threads"
    threads, flags = 16, 0


class Shardckpt(Tool):
    name = "shardckpt"
    overlap = False

    def save(self, state: State, folder: Path) -> None:
        shardckpt.save(state, folder, step=1)

    def load(self, state: State, folder: Path) -> None:
        shardckpt.resume(state, folder)

    def start(self, state: State, folder: Path) -> Wait:
        return shardckpt.save_async(state, folder, overlap=self.overlap).result


class ShardckptLoad(Shardckpt):
    """The row above it times `resume`. This one times `load`, which checks every byte before it changes any."""

    name = "shardckpt, load"
    only_loads = True

    def load(self, state: State, folder: Path) -> None:
        shardckpt.load(state, folder)


class ShardckptOverlap(Shardckpt):
    name = "shardckpt, overlap=True"
    overlap = True


def _fill(state: State, loaded: dict[str, torch.Tensor]) -> None:
    for name, tensor in flat_tensors(state).items():
        tensor.copy_(loaded[name])


class TorchSave(Tool):
    name = "torch.save"

    def save(self, state: State, folder: Path) -> None:
        folder.mkdir()
        torch.save(flat_tensors(state), folder / "state.pt")
        make_durable(folder)

    def load(self, state: State, folder: Path) -> None:
        _fill(state, torch.load(folder / "state.pt", "cpu", mmap=True))


class Safetensors(Tool):
    name = "safetensors"

    def save(self, state: State, folder: Path) -> None:
        folder.mkdir()
        safetensors.torch.save_file(flat_tensors(state), folder / "state.safetensors")
        make_durable(folder)

    def load(self, state: State, folder: Path) -> None:
        _fill(state, safetensors.torch.load_file(folder / "state.safetensors"))


class Fastsafetensors(Tool):
    """It reads each file on one thread, so it gets as many files as it has threads, all of about the same size."""

    name = needs = "fastsafetensors"
    only_loads = True
    _FILES = 16

    def __init__(self) -> None:
        from fastsafetensors import fastsafe_open  # here, so that no load is charged for the import

        self._open = fastsafe_open

    def save(self, state: State, folder: Path) -> None:
        files: list[dict[str, torch.Tensor]] = [{} for _ in range(self._FILES)]
        sizes = [0] * self._FILES
        for name, tensor in sorted(flat_tensors(state).items(), key=lambda item: -item[1].nbytes):
            smallest = sizes.index(min(sizes))
            files[smallest][name] = tensor
            sizes[smallest] += tensor.nbytes
        folder.mkdir()
        for number, tensors in enumerate(filter(None, files)):
            safetensors.torch.save_file(tensors, folder / f"{number}.safetensors")
        make_durable(folder)

    def load(self, state: State, folder: Path) -> None:
        device = str(next(state["model"].parameters()).device)
        with self._open(filenames=sorted(map(str, folder.iterdir())), nogds=True, device=device) as opened:
            _fill(state, {name: opened.get_tensor(name) for name in opened.keys()})
            if device != "cpu":
                torch.cuda.synchronize()  # its buffers are not torch's, so freeing them does not follow the stream


class Dcp(Tool):
    name = "DCP"

    def save(self, state: State, folder: Path) -> None:
        dcp.save(flat_tensors(state), storage_writer=dcp.FileSystemWriter(folder, thread_count=4))
        make_durable(folder)

    def load(self, state: State, folder: Path) -> None:
        dcp.load(flat_tensors(state), checkpoint_id=folder)

    def start(self, state: State, folder: Path) -> Wait:
        future: Any = dcp.async_save(flat_tensors(state), storage_writer=dcp.FileSystemWriter(folder, thread_count=4))
        return future.result


class TorchCheckpointing(Tool):
    name, needs = "torch-checkpointing", "torch_checkpointing"

    @staticmethod
    def _manager(background: bool) -> Any:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_async_save() if background else CheckpointManager.Config.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)  # its faster setting on ext4
        if background and not torch.cuda.is_available():
            staging = config.save.staging_config
            staging.use_pinned_memory = staging.use_non_blocking_copy = False
        return config.build()

    @cached_property
    def _foreground(self) -> Any:
        return self._manager(background=False)

    @cached_property
    def _background(self) -> Any:
        return self._manager(background=True)

    def save(self, state: State, folder: Path) -> None:
        self._foreground.save(str(folder), {"state": flat_tensors(state)})
        make_durable(folder)

    def load(self, state: State, folder: Path) -> None:
        self._foreground.load(str(folder), into={"state": flat_tensors(state)})

    def start(self, state: State, folder: Path) -> Wait:
        future = self._background.save(str(folder), {"state": flat_tensors(state)})
        with self._background.lock():  # free once the state is staged
            return future.result

    def close(self) -> None:
        if "_background" in vars(self):
            self._background.close()


class Moonclip(Tool):
    name, needs = "Moonclip", "moonclip"

    def save(self, state: State, folder: Path) -> None:
        self.start(state, folder)()
        make_durable(folder)

    def load(self, state: State, folder: Path) -> None:
        from moonclip import CheckpointManager

        CheckpointManager(str(folder)).load_latest(**state)

    def start(self, state: State, folder: Path) -> Wait:
        from moonclip import CheckpointManager

        manager = CheckpointManager(str(folder))
        manager.save(step=1, **state)
        return manager.flush


def installed(*kinds: type[Tool]) -> list[Tool]:
    return [kind() for kind in kinds if find_spec(kind.needs)]
