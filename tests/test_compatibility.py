"""The two promises: released checkpoints keep opening, and programs keep working."""

import dataclasses
import inspect
import shutil
import typing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import safetensors.torch
import torch
import typer
from support import spec_reader
from support.files import DATA
from support.ranks import in_new_process
from support.setups import Torch
from support.trees import assert_same
from support.values import VALUES

import shardckpt
from shardckpt.cli.main import app

ADAPTERS = ("torchtitan", "megatron")  # slow to import, and Megatron patches torch
WEIGHTS = {"w": torch.arange(6000.0).view(60, 100), "h": torch.arange(-9, 9).bfloat16()}


@pytest.fixture
def frozen(tmp_path):
    """A copy, since reading notes damage in the folder."""
    return Path(shutil.copytree(DATA / "format-1", tmp_path / "format-1"))


def test_plain(frozen):
    assert_same(shardckpt.read(frozen / "plain"), {**VALUES, "weights": WEIGHTS})
    shardckpt.resume({"weights": None}, frozen / "plain")
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(7).get_state())


@pytest.mark.parametrize("name", ["compressed", "linked"])
def test_compressed_and_linked(frozen, name):
    for checkpoint in shardckpt.checkpoints(frozen / name):
        expected = {**WEIGHTS, "step": checkpoint.step}
        assert_same([shardckpt.read(checkpoint.path), spec_reader.read(checkpoint.path)[0]], [expected] * 2)
    assert shardckpt.verify(frozen / name).ok
    assert shardckpt.save(WEIGHTS, frozen / name, step=9, compress=name == "compressed").bytes_reused > 0


def test_zero3_of_three_ranks(frozen):
    expected, plain = safetensors.torch.load_file(frozen / "zero3-gathered.safetensors"), Torch("plain", 1)
    assert shardckpt.resume(plain.target, frozen / "zero3") == 2
    state = plain.gathered()
    assert_same({key: state[key.split("/")[0]][key.split("/")[1]] for key in expected}, expected)
    assert shardckpt.read(frozen / "zero3")["rank"] == {0: 0, 1: 1, 2: 2}


def test_partial(frozen):
    model = torch.nn.Linear(100, 60)
    model.weight.requires_grad_(False)
    with pytest.raises(shardckpt.MismatchError, match="wrong base"):
        shardckpt.load(model, frozen / "trainable-only")
    model.weight.copy_(WEIGHTS["w"])
    shardckpt.load(model, frozen / "trainable-only")
    assert_same(model.bias, torch.arange(60.0))
    assert_same(shardckpt.read(frozen / "salvaged"), {"w": WEIGHTS["w"]})
    assert [shardckpt.checkpoints(frozen / name)[0].partial for name in ("salvaged", "trainable-only")] == [
        "salvaged",
        "trainable-only",
    ]


def test_damaged(frozen):
    verdicts = {2: "is corrupt: bytes", 3: "is cut short", 4: "index is missing", 5: "manifest does not match"}
    problems = {
        int(finding.path.name[5:]): finding.problem for finding in shardckpt.verify(frozen / "damaged").findings
    }
    assert problems.keys() == verdicts.keys() and all(verdicts[step] in problems[step] for step in verdicts)
    assert {each.step: each.status for each in shardckpt.checkpoints(frozen / "damaged")}[6] == "incomplete"
    assert shardckpt.resume({"t": torch.zeros(9)}, frozen / "damaged") == 1


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD and typing.get_args(parameter.annotation):
            yield from (f"{name}({option}=)" for option in typing.get_args(parameter.annotation)[0].__annotations__)
        elif parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({place}{parameter.name}{default})"


def members_of(*integrations):
    modules = {name: import_module(f"shardckpt.integrations.{name}") for name in integrations}
    return {
        f"integrations.{at}.{name}": getattr(module, name) for at, module in modules.items() for name in module.__all__
    }


def surface_of(members):
    for name, member in members.items():
        yield name
        if dataclasses.is_dataclass(member):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(member))
        elif isinstance(member, type) and issubclass(member, Exception):
            yield f"{name} is a {member.__base__.__name__}"
        else:
            yield from parameters(name, member)
        yield from (f"{name}.{method}" for method in ("ok", "requested", "errno") if hasattr(member, method))


def public_surface():
    for package in ("transformers", "lightning"):
        pytest.importorskip(package)
    yield from surface_of({name: getattr(shardckpt, name) for name in shardckpt.__all__})
    yield from surface_of(members_of("transformers", "lightning", "lightning_strategies", "dcp"))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"shardckpt {name} {option.opts[0]}" for option in command.params)


def pinned(of_adapters):
    lines = (DATA / "public-surface.txt").read_text().splitlines()
    return {line for line in lines if line.startswith(tuple(f"integrations.{x}." for x in ADAPTERS)) == of_adapters}


def test_the_public_surface_is_as_pinned():
    assert set(public_surface()) == pinned(of_adapters=False)


def surface_of_adapters():
    return set(surface_of(members_of(*ADAPTERS)))


@pytest.mark.slow
@pytest.mark.skipif(not all(map(find_spec, ADAPTERS)), reason="needs torchtitan and megatron-core")
def test_the_adapters_are_as_pinned():
    assert in_new_process(surface_of_adapters) == pinned(of_adapters=True)
