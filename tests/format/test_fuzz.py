"""Mutated input, with its digests and CRCs recomputed, may give only a quick ShardckptError.

FUZZ_CASES=5000 runs longer; FUZZ_SEED picks other cases.
"""

import argparse
import io
import json
import logging
import os
import random
import resource
import shutil
import signal
import sys
import warnings
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.files import DATA
from support.forgery import Forgery
from support.ranks import in_new_process
from support.trees import state_dicts, training_state

import shardckpt
from shardckpt.cli.inspect import describe, show
from shardckpt.storage.location import locate

CASES, SEED = int(os.getenv("FUZZ_CASES", 60)), int(os.getenv("FUZZ_SEED", 0))
NUMBERS = [0, 1, -1, 2, 7, 255, 4096, 2**31, 2**40, 2**63 - 1, -(2**63), 2**64 - 1]
TAGS = "tensor int list set dict counter defaultdict deque range dtype size ndarray sparse quantized object".split()
ODD = [None, True, 1.5, float("nan"), "", "../x", "\x1b[2J", b"", [], {}, [[]], ["per-rank", None], ["omitted", None]]


def varied():
    dense = torch.eye(3)
    quantized = torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)
    values = [2**70, {1: (2,)}, {3}, np.arange(3), np.float32(1), range(3), torch.int8, argparse.Namespace(a=1)]
    return {"sparse": dense.to_sparse(), "quantized": quantized, "view": dense.T[1:], "values": values}


def mutate_tree(root, chance):
    places, stack = [], [root]
    while stack:
        node = stack.pop()
        keys = list(node) if isinstance(node, dict) else range(min(len(node), 40))
        places += [(node, key) for key in keys]
        stack += [node[key] for key in keys if isinstance(node[key], dict | list)]
    for node, key in chance.sample(places, chance.choice((1, 1, 1, 2))):
        other, other_key = chance.choice(places)
        try:
            old, kind = node[key], chance.randrange(6)
            if kind == 0:
                del node[key]
            elif kind == 1:
                node[key] = json.loads(json.dumps(other[other_key], default=lambda _: None))
            elif kind < 5 and type(old) is int:
                node[key] = chance.choice([*NUMBERS, old // 2, old % 2**62 + 1, old % 2**60 * 2])
            else:
                node[key] = chance.choice(
                    TAGS if kind < 5 and old in TAGS else json.loads(json.dumps(ODD, default=list)) + NUMBERS
                )
        except LookupError:  # the first mutation took it away
            pass


def mutate_bytes(data, chance):
    for _ in range(chance.choice((1, 1, 2, 4))):
        at, source = chance.randrange(len(data)), chance.randrange(len(data))
        kind, length = chance.randrange(4), chance.choice((1, 1, 2, 4, 8))
        patch = [
            bytes([data[at] ^ 1 << chance.randrange(8)]),
            chance.randbytes(1),
            b"\xff" * length,
            data[source : source + length],
        ][kind]
        data[at : at + len(patch)] = patch[: len(data) - at]
    return data


def mutate_pickle(file, chance):
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, mutate_bytes(bytearray(data), chance) if name.endswith(".pkl") else data)


def forge(part):
    def mutate(source, chance):
        forgery = Forgery(next(source.glob("s*-0*")))
        if part == "planes":
            forgery.change_shard(chance.choice(forgery.index["shards"]), lambda data: mutate_bytes(data, chance))
        else:
            mutate_tree(getattr(forgery, part), chance)
        forgery.write()

    return mutate


def mutate_file(file, chance, cut=False):
    data = mutate_bytes(bytearray(file.read_bytes()), chance)
    file.write_bytes(data[: chance.randrange(len(data))] if cut else data)


def mutate_header(file, chance):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    mutate_tree(header := json.loads(data[8:end]), chance)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def make_run(path):
    state = {**training_state(), **varied(), "smooth": torch.arange(9000.0)}
    shardckpt.save(state, path, step=1, compress=True, metrics={"loss": 0.5, "tokens": 7})


def frozen(name):
    return lambda path: shutil.copytree(DATA / "release-1.1/saved" / name, path)


def mutate_output(output, chance):
    """The checkpoint's contents, and the state file of a stock checkpoint before it."""
    (stock := output / "checkpoint-1").mkdir()
    safetensors.torch.save_file({"w": torch.ones(1)}, stock / "model.safetensors")
    mutate_file(Path(shutil.copy(output / "checkpoint-2/trainer_state.json", stock)), chance)
    forge("contents")(output / "checkpoint-2", chance)


def make_pt(path, **options):
    torch.save({**state_dicts(training_state()), **varied()}, path, **options)


TARGETS = {
    "manifest": (make_run, forge("manifest")),
    "values": (make_run, forge("contents")),
    "index": (make_run, forge("index")),
    "planes": (make_run, forge("planes")),
    "objects": (frozen("objects"), forge("contents")),
    "replicas": (frozen("drifted"), forge("contents")),
    "opaque": (frozen("dcp"), forge("contents")),
    "slices": (frozen("slices"), forge("contents")),
    "partitions": (frozen("partitions"), forge("contents")),
    "trainer": (frozen("trainer"), mutate_output),
    "safetensors": (
        lambda path: safetensors.torch.save_file(training_state()["model"].state_dict(), path),
        mutate_header,
    ),
    "pickle": (make_pt, mutate_pickle),
    "zip": (make_pt, mutate_file),
    "legacy": (lambda path: make_pt(path, pickle_protocol=4, _use_new_zipfile_serialization=False), mutate_file),
    "salvage": (make_pt, lambda file, chance: mutate_file(file, chance, cut=True)),
    "zero": (
        lambda path: shutil.copytree(DATA / "deepspeed/0.9.5-stage3-fp32", path),
        lambda folder, chance: mutate_pickle(chance.choice(sorted(folder.glob("*/*.pt"))), chance),
    ),
    "dcp": (
        lambda path: dcp.save(state_dicts(training_state()), checkpoint_id=path, no_dist=True),
        lambda folder, chance: mutate_file(folder / ".metadata", chance),
    ),
}


def uses(source, out):
    yield lambda: shardckpt.verify(source)
    yield lambda: show(describe(locate(source), None))
    yield lambda: shardckpt.convert(source, out / "run", salvage=True)
    for run in (source, out / "run"):
        yield lambda run=run: shardckpt.read(run)
        yield lambda run=run: shardckpt.resume(
            {**training_state(steps=0), **dict.fromkeys(varied())}, run, strict=False
        )
    yield lambda: shardckpt.convert(source, out / "trainer", to="trainer")
    yield lambda: shardckpt.convert(source, out / "dcp", to="dcp")
    yield lambda: shardckpt.convert(source, out / "back.pt", salvage=True)
    yield lambda: shardckpt.convert(source, out / "back.safetensors", dtype="bf16", salvage=True)


def fuzz(name, root):
    def too_slow(*_):
        raise SystemExit("a case took too long")

    def watch(event, arguments):
        if event == "open" and isinstance(path := arguments[0], str) and not path.endswith((".py", ".pyc")):
            if not os.path.normpath(path).startswith((str(root), "/proc/", "/sys/fs/cgroup/")) and os.path.isfile(path):
                outside.append(path)

    warnings.simplefilter("ignore")
    logging.disable()
    os.fsync = lambda _: None  # only the parsers are under test
    make, mutate = TARGETS[name]
    make(root / "seed")
    signal.signal(signal.SIGALRM, too_slow)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + (2 << 30),) * 2)
    outside, crashes, refused = [], {}, 0
    sys.addaudithook(watch)
    for case in range(SEED * CASES, (SEED + 1) * CASES):
        out = root / "case"
        out.mkdir()
        (shutil.copytree if (root / "seed").is_dir() else shutil.copy)(root / "seed", out / "source")
        mutate(out / "source", random.Random(case))
        signal.alarm(20)
        for number, use in enumerate(uses(out / "source", out)):
            try:
                with redirect_stdout(io.StringIO()) as printed:
                    use()
                assert "\x1b" not in printed.getvalue()
            except shardckpt.ShardckptError:
                refused += number == 2
            except (Exception, SystemExit) as error:
                frames = [
                    entry for entry in pytest.ExceptionInfo.from_current().traceback if "shardckpt" in str(entry.path)
                ]
                place = f"{frames[-1].path.name}:{frames[-1].lineno + 1}" if frames else "test"
                crashes.setdefault(place, f"case {case}, use {number}: {error!r:.200}")
        shutil.rmtree(out)
    signal.alarm(0)
    return crashes, outside, refused


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with /proc and rlimits")
@pytest.mark.timeout(300 + CASES)
@pytest.mark.parametrize("name", TARGETS)
def test_bad_input_gives_only_a_quick_error(name, tmp_path):
    crashes, outside, refused = in_new_process(fuzz, name, tmp_path)
    assert not crashes, "\n".join(f"{place} {crash}" for place, crash in crashes.items())
    assert outside == [] and 0 < refused < CASES  # the cases reach both sides of the checks
