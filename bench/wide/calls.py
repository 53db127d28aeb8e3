"""Saving, loading and managing runs."""

import copy
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file

import shardckpt
from bench.measure import MIB, make_durable
from bench.wide.rows import Input, Row, network, safetensors_save, synced, torch_save

_CHECKPOINTS = 10


def rows(given: Input) -> Iterator[Row]:
    for area in (_saves, _loads, _managing, _beside_a_busy_thread):
        yield from area(given)


def _saves(given: Input) -> Iterator[Row]:
    model, out, fresh = given.model, given.out, given.empty_out
    stock = ("torch.save, fsync", lambda: torch_save(model.state_dict(), out / "model.pt"))
    limit = None if given.is_large else 4
    yield Row("save", lambda: shardckpt.save(model, out / "run"), *stock, fresh, limit)
    yield Row("save, compress=True", lambda: shardckpt.save(model, out / "run", compress=True), *stock, fresh)
    yield Row("save to NodeLocal", lambda: shardckpt.save(model, shardckpt.NodeLocal(out / "run")), *stock, fresh)
    yield Row("save_async to its end", lambda: shardckpt.save_async(model, out / "run").result(), *stock, fresh)

    def change() -> None:
        shardckpt.wait()
        for parameter in model.parameters():
            parameter.data += 0.01

    def checkpointer() -> None:
        with shardckpt.Checkpointer(model, out / "loop", every=1000, until=1000) as run:
            for step in range(1000):
                run.step(step + 1)

    yield Row("Checkpointer, 1,000 steps and a save", checkpointer, *stock, fresh)
    yield Row("save again, keep=1", lambda: shardckpt.save(model, out / "again", keep=1), *stock, change, limit)
    in_the_background = partial(shardckpt.save_async, model, out / "again", keep=1)
    yield Row("save_async blocks", in_the_background, "deepcopy", lambda: copy.deepcopy(model.state_dict()), change)
    shardckpt.wait()

    model[:-1].requires_grad_(False)
    partly = partial(shardckpt.save, model, out / "trainable", trainable_only=True, keep=1)
    wholly = partial(shardckpt.save, model, out / "whole", keep=1)
    yield Row("trainable_only, again", partly, "our full save, again", wholly, target=given.if_large(1.2))
    model.requires_grad_(True)


def _loads(given: Input) -> Iterator[Row]:
    model, run, file = given.model, given.run(), given.safetensors()
    narrow = copy.deepcopy(model).bfloat16()

    def stock_load(into: torch.nn.Module = model) -> None:
        into.load_state_dict(load_file(file))

    def each(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], object]:
        """safetensors only maps the file, and reads nothing until a tensor is used."""
        return lambda: {name: change(tensor) for name, tensor in load_file(file).items()}

    def one_tensor() -> torch.Tensor:
        with safe_open(file, "pt") as opened:
            return opened.get_tensor("3.weight").clone()

    stock, limit = ("safetensors", stock_load), given.if_large
    if given.is_large:
        yield Row("(reading and hashing alone)", partial(_read_and_hash, file, bytearray(file.stat().st_size)), *stock)
    yield Row("resume", lambda: shardckpt.resume(model, run), *stock, target=limit(1.6))
    yield Row("load", lambda: shardckpt.load(model, run), *stock)
    yield Row("resume from NodeLocal", lambda: shardckpt.resume(model, shardckpt.NodeLocal(run)), *stock)
    into_bf16 = ("safetensors", partial(stock_load, narrow))
    yield Row("resume into bf16", lambda: shardckpt.resume(narrow, run), *into_bf16, target=limit(1.6))
    yield Row("load into bf16", lambda: shardckpt.load(narrow, run), *into_bf16)
    yield Row("read", lambda: shardckpt.read(run), "safetensors, clone", each(torch.clone))
    as_bf16 = partial(shardckpt.read, run, dtype="bf16")
    yield Row("read(dtype=)", as_bf16, "safetensors, cast", each(torch.Tensor.bfloat16), target=limit(1.2))
    one = partial(shardckpt.read, run, keys=["model.3.weight"])
    yield Row("read of one tensor", one, "safe_open, clone", one_tensor, target=limit(2.5))


def _read_and_hash(file: Path, memory: bytearray) -> None:
    """The least that a verified load can do: each core reads a megabyte into place, and hashes it."""

    def work(starts: range) -> None:
        with open(file, "rb", buffering=0) as opened:
            for start in starts:
                os.preadv(opened.fileno(), [part := memoryview(memory)[start : start + MIB]], start)
                xxhash.xxh3_128().update(part)

    share = -(-len(memory) // (cores := os.cpu_count() or 1))
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, [range(first, first + share, MIB) for first in range(0, len(memory), share)]))


def _sha256_of(file: Path) -> None:
    with open(file, "rb") as opened:
        state = hashlib.sha256()
        while data := opened.read(1 << 20):
            state.update(data)


def _managing(given: Input) -> Iterator[Row]:
    run, file, out = given.run(), given.safetensors(), given.out

    def copy_the_file() -> None:
        synced(shutil.copy(file, out))

    yield Row("verify", lambda: shardckpt.verify(run), "SHA-256", partial(_sha256_of, file))
    yield Row("copy", lambda: shardckpt.copy(run, out / "copy"), "shutil.copy, fsync", copy_the_file, given.empty_out)
    if given.is_large:  # the rest reads no tensor
        return

    def fill() -> None:
        given.empty_out()
        for step in range(_CHECKPOINTS):
            shardckpt.save(given.model, out / "run", step=step)
            safetensors_save(given.model.state_dict(), out / f"{step}.safetensors")
        make_durable(out)

    def stock_listing() -> object:
        return [(file.stat().st_size, safe_open(file, "pt").metadata()) for file in sorted(out.glob("*.safetensors"))]

    def stock_pruning() -> None:
        for file in sorted(out.glob("*.safetensors"))[:-1]:
            file.unlink()
        synced(out)

    def note(text: str) -> None:
        (out / "note.json").write_text(text)
        synced(out / "note.json", out)

    yield Row("prune", lambda: shardckpt.prune(out / "run", keep=1), "unlink, fsync", stock_pruning, fill)
    fill()
    yield Row("checkpoints", lambda: shardckpt.checkpoints(out / "run"), "glob, headers", stock_listing)
    yield Row("follow", lambda: next(shardckpt.follow(out / "run")), "glob, headers", stock_listing)
    pin_and_unpin = lambda: (shardckpt.pin(out / "run"), shardckpt.unpin(out / "run"))  # noqa: E731
    yield Row("pin and unpin", pin_and_unpin, "two notes, fsync", lambda: (note("kept"), note("")))
    add = partial(shardckpt.add_metrics, out / "run", step=3, metrics={"loss": 0.5})
    yield Row("add_metrics", add, "a JSON file, fsync", lambda: note(json.dumps({"loss": 0.5})))


def _while_a_thread_spins(call: Callable[[], object]) -> None:
    is_done = False

    def spin() -> None:
        while not is_done:
            sum(range(100))

    (thread := threading.Thread(target=spin)).start()
    try:
        call()
    finally:
        is_done = True
        thread.join()


def _beside_a_busy_thread(given: Input) -> Iterator[Row]:
    if not given.is_large:
        return
    model = network(2 * given.gigabytes)
    run = given.saved("twice", lambda path: shardckpt.save(model, path, step=1))
    calls = {
        "save_async to its end": (lambda: shardckpt.save_async(model, given.out / "run").result(), 2),
        "resume": (lambda: shardckpt.resume(model, run), 3),
        "load": (lambda: shardckpt.load(model, run), 3),
    }
    for name, (call, limit) in calls.items():
        busy = partial(_while_a_thread_spins, call)
        yield Row(f"{name}, beside a busy thread", busy, "the same without", call, given.empty_out, limit)
