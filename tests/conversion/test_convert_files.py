"""torch and safetensors files, in and out. Expected values come from torch.load and the safetensors library."""

import argparse
import os
import pickle
import sys
import types
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from support.files import flip, names
from support.forgery import Payload
from support.trees import assert_same, frozen, network, state_dicts, take_step, tensors, training_state

import shardckpt

LAYOUTS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}}


def ordinary_tree():
    base = torch.randn(6, 8)
    return {
        **state_dicts(training_state()),
        "views": [base, base.T, base[1:4, ::2], base[0].expand(3, 8), torch.tensor(1 + 2j).conj()],
        "dtypes": [
            base.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.int8, torch.bool, torch.complex64)
        ],
        "odd": [torch.tensor(3), torch.zeros(0, 2), base.to_sparse()],
        "values": {1: (2.5, None), "1": [b"\xff", {3}], "big": 2**80, "counter": Counter("aab"), "size": base.shape},
    }


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_there_and_back_gives_an_equal_tree(tmp_path, run, layout, protocol):
    tree = ordinary_tree()
    torch.save(tree, tmp_path / "in.pt", pickle_protocol=protocol, **LAYOUTS[layout])
    assert shardckpt.convert(tmp_path / "in.pt", run).objects == ()
    assert_same(shardckpt.read(run), tree)
    shardckpt.convert(run, tmp_path / "back.pt")
    for mmap in (False, True):
        back = torch.load(tmp_path / "back.pt", weights_only=True, mmap=mmap)
        assert_same(back, tree)
    assert (
        back["model"]._metadata == tree["model"]._metadata and zipfile.ZipFile(tmp_path / "back.pt").testzip() is None
    )


def test_newer_dtypes_and_quantized_tensors(tmp_path, run):
    base = torch.rand(4, 4)
    tree = [base.to(torch.float8_e4m3fn), base.to(torch.uint16), torch.quantize_per_tensor(base, 0.1, 2, torch.quint8)]
    torch.save(tree, tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run)
    shardckpt.convert(run, tmp_path / "back.pt")
    assert_same(torch.load(tmp_path / "back.pt", weights_only=True), tree)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_saved_from_cuda(tmp_path, run, layout, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    torch.save(tensors(0), tmp_path / "in.pt", **LAYOUTS[layout])
    assert b"cuda:3" in (tmp_path / "in.pt").read_bytes()
    shardckpt.convert(tmp_path / "in.pt", run)
    assert_same(shardckpt.read(run), tensors(0))


def test_a_saved_optimizer_comes_out_as_load_state_dict_takes_it(tmp_path, run):
    saved, target = training_state(0), training_state(1, steps=0)
    shardckpt.save(saved, run)
    shardckpt.convert(run, tmp_path / "out.pt")
    for name, state in torch.load(tmp_path / "out.pt", weights_only=True).items():
        target[name].load_state_dict(state)
    assert_same(state_dicts(target), state_dicts(saved))


def test_a_converted_file_resumes_live_objects(tmp_path, run):
    saved, target = training_state(0), training_state(1, steps=0)
    torch.save(state_dicts(saved), tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run, step=2)
    assert shardckpt.resume(target, run) == 2
    for state in (saved, target):
        torch.manual_seed(0)
        take_step(**state)
    assert_same(state_dicts(target), state_dicts(saved))


@pytest.mark.parametrize("wrap", [dict, lambda state: {f"module.{key}": value for key, value in state.items()}])
@pytest.mark.parametrize("key", [None, "model", "state_dict", "module"])
def test_a_bare_module_finds_its_weights(tmp_path, run, key, wrap):
    weights, target = wrap(frozen(network(0))), network(1)
    torch.save({key: weights, "epoch": 3} if key else weights, tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run)
    shardckpt.load(target, run)
    assert_same(frozen(target), frozen(network(0)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_that_a_file_names_is_run(tmp_path, run, layout):
    harmless = Payload(os.mkdir, (str(tmp_path / "ran"),))
    nested = Payload(torch.storage._load_from_bytes, (pickle.dumps(harmless),))
    torch.save({"t": torch.ones(2), "direct": harmless, "nested": nested}, tmp_path / "in.pt", **LAYOUTS[layout])
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(harmless))
    result = shardckpt.convert(tmp_path / "in.pt", run)
    assert result.objects == ("direct: posix.mkdir", "nested: torch.storage._load_from_bytes")
    assert shardckpt.read(run)["direct"] == shardckpt.ForeignObject("posix.mkdir", (str(tmp_path / "ran"),))
    with pytest.raises(shardckpt.UnsupportedError):
        shardckpt.convert(tmp_path / "bare.pt", tmp_path / "bare")
    shardckpt.convert(run, tmp_path / "back.pt")
    torch.load(tmp_path / "back.pt", weights_only=False)
    assert not (tmp_path / "ran").exists()


def test_objects_of_any_class_are_kept_as_data_and_listed(tmp_path, run, monkeypatch):
    omegaconf = pytest.importorskip("omegaconf")
    module = types.ModuleType("gone_since")
    module.Config = type("Config", (), {"__module__": "gone_since"})
    config = module.Config()
    config.weight = torch.ones(2)
    plain = {"scalar": np.float64(0.5), "array": np.arange(5000).reshape(50, 100).T}
    objects = {"args": argparse.Namespace(lr=1), "hydra": omegaconf.OmegaConf.create({"a": 1}), "own": config}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone_since", module)
        torch.save({**plain, **objects, "whole": network()}, tmp_path / "in.pt")
    (tmp_path / "gone_since.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert shardckpt.convert(tmp_path / "in.pt", run).objects == (
        "args: argparse.Namespace",
        "hydra: omegaconf.dictconfig.DictConfig",
        "own: gone_since.Config",
        "whole: torch.nn.modules.container.Sequential",
    )
    tree = shardckpt.read(run)
    assert_same([tree["own"].state, {key: tree[key] for key in plain}], [vars(config), plain])
    shardckpt.convert(run, tmp_path / "back.pt")
    assert torch.load(tmp_path / "back.pt", weights_only=False)["args"] == objects["args"]


def test_torchscript_is_refused_with_a_way_out(tmp_path, run):
    with zipfile.ZipFile(tmp_path / "in.pt", "w") as archive:
        for name in ("data.pkl", "constants.pkl"):
            archive.writestr(f"model/{name}", pickle.dumps(()))
    with pytest.raises(shardckpt.UnsupportedError, match="TorchScript"):
        shardckpt.convert(tmp_path / "in.pt", run)


@pytest.fixture
def whole(tmp_path):
    torch.save(tensors(0, count=4), tmp_path / "whole.pt")
    return tmp_path / "whole.pt"


ADAPTER_OF_40_BYTES = (32).to_bytes(8, "little") + b'{"__metadata__":{"format":"pt"}}'
PLACEHOLDERS = safetensors.torch.save({"q.lora_A.weight": torch.zeros(0)})
NO_CHECKPOINTS = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\nsize 12\n",
    "web page": b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>",
    "never reached the disk": bytes(5000),
    "no tensors at all.*ZeRO-3.*--to peft": ADAPTER_OF_40_BYTES,
    "empty placeholders.*ZeRO-3.*--to peft": PLACEHOLDERS,
    "cut short": safetensors.torch.save({"t": torch.ones(99)})[:-1],
}


@pytest.mark.parametrize("message", NO_CHECKPOINTS)
def test_a_file_is_judged_by_its_content(tmp_path, run, message):
    (tmp_path / "model.pt").write_bytes(NO_CHECKPOINTS[message])
    with pytest.raises(shardckpt.DamagedError, match=message) as raised:
        shardckpt.convert(tmp_path / "model.pt", run)
    assert shardckpt.verify(tmp_path / "model.pt").findings[0].problem in str(raised.value) and not run.exists()


def test_a_pt_named_safetensors_converts(whole, run):
    assert shardckpt.convert(whole.rename(whole.with_suffix(".safetensors")), run).source == "torch file"
    assert_same(shardckpt.read(run), tensors(0, count=4))


def test_a_flipped_bit_never_gets_a_valid_manifest(whole, run):
    flip(whole, 500_000)
    assert not torch.equal(torch.load(whole)["t2"], tensors(0, count=4)["t2"])  # torch does not notice
    with pytest.raises(shardckpt.DamagedError, match="CRC.*t2.*--salvage"):
        shardckpt.convert(whole, run)
    assert not run.exists() and shardckpt.verify(whole).findings[0].tensors == ("t2",)
    assert shardckpt.convert(whole, run, salvage=True).lost == ("t2",)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_salvage_recovers_every_whole_tensor_wherever_the_file_ends(tmp_path, layout):
    saved, file = tensors(0, count=4, elements=300), tmp_path / "cut.pt"
    torch.save(saved, file, **LAYOUTS[layout])
    data = file.read_bytes()
    for length in range(1, len(data), 97):
        file.write_bytes(data[:length])
        expected = {name: tensor for name, tensor in saved.items() if tensor.numpy().tobytes() in data[:length]}
        if length > 20:
            assert not shardckpt.verify(file).ok
        with pytest.raises(shardckpt.ShardckptError):
            shardckpt.convert(file, tmp_path / "never", salvage=not expected)
        if expected:
            run = tmp_path / str(length)
            assert set(shardckpt.convert(file, run, salvage=True).lost) == saved.keys() - expected.keys()
            assert_same(shardckpt.read(run), expected)
            assert shardckpt.checkpoints(run)[0].partial == "salvaged"


def test_whoever_reads_a_salvaged_run_is_told(tmp_path, run, caplog):
    torch.save(tensors(0, count=4, elements=300), file := tmp_path / "cut.pt")
    file.write_bytes(file.read_bytes()[:-2000])
    shardckpt.convert(file, run, salvage=True)
    caplog.clear()
    shardckpt.load(shardckpt.read(run), run)
    assert caplog.text.count("was salvaged from a damaged file") == 2


def test_safetensors_in_and_out(tmp_path, run):
    saved = {**tensors(0), "half": torch.randn(3, 1).half(), "flag": torch.tensor(True), "none": torch.zeros(0, 3)}
    safetensors.torch.save_file(saved, tmp_path / "in.safetensors")
    shardckpt.convert(tmp_path / "in.safetensors", run)
    shardckpt.convert(run, tmp_path / "out.safetensors")
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), saved)
    assert not shardckpt.verify(tmp_path / "in.safetensors").checksums


def test_only_and_dtype(tmp_path, run):
    state = training_state()
    shardckpt.save(state, run)
    result = shardckpt.convert(run, tmp_path / "weights.pt", to="state-dict", dtype="bf16")
    assert result.left_out == ("optimizer",)
    assert_same(torch.load(tmp_path / "weights.pt"), frozen(state["model"].bfloat16()))
    shardckpt.convert(run, tmp_path / "part.pt", only=["model.3.*"])
    assert list(torch.load(tmp_path / "part.pt")["model"]) == ["3.weight", "3.bias"]


def test_nothing_is_replaced_without_force(whole, tmp_path, run):
    shardckpt.convert(whole, run)
    (tmp_path / "out.pt").write_text("mine")
    for source, destination in ((run, tmp_path / "out.pt"), (whole, run), (whole, whole)):
        with pytest.raises(shardckpt.UsageError, match="--force"):
            shardckpt.convert(source, destination)
    assert (tmp_path / "out.pt").read_text() == "mine" and len(shardckpt.checkpoints(run)) == 1


def test_converting_onto_the_input_keeps_the_values(whole, run):
    shardckpt.convert(whole, whole, force=True)
    shardckpt.convert(whole, run)
    shardckpt.convert(run, run, force=True, compress=True)
    assert_same([torch.load(whole), shardckpt.read(run)], [tensors(0, count=4)] * 2)


def test_a_damaged_run_gives_no_output_file(tmp_path, run):
    flip(next(shardckpt.save(OrderedDict(tensors(0)), run).path.glob("*.safetensors")))
    for name in ("out.pt", "out.safetensors"):
        with pytest.raises(shardckpt.DamagedError):
            shardckpt.convert(run, tmp_path / name)
    assert names(tmp_path) == ["run"]
