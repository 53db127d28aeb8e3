"""convert --to dcp, as read by DCP's own storage."""

import decimal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.files import flip, names, shards
from support.trees import assert_same, state_dicts, training_state
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardckpt
from shardckpt.integrations.dcp import Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("source", ["run", "dcp", "stock dcp"])
def test_a_model_and_its_optimizer_resume(source, run, tmp_path):
    def flat(state):
        return dict(zip(state, get_state_dict(*state.values()), strict=True))

    saved, target = training_state(0), training_state(1, steps=0)
    if source == "run":
        shardckpt.save(saved, run)
    else:
        dcp.save(flat(saved), storage_writer=(Writer if source == "dcp" else dcp.FileSystemWriter)(run))
    assert shardckpt.convert(run, tmp_path / "out", to="dcp").to == "dcp"
    dcp.load(state := flat(target), checkpoint_id=tmp_path / "out")
    set_state_dict(*target.values(), model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same(state_dicts(target), state_dicts(saved))


def test_every_kind_of_entry(run, tmp_path):
    tied = torch.randn(3, 2_000_000).bfloat16()  # more than one slab
    tensors = {"a": tied, "b": tied, "scalar": torch.tensor(True), "fp8": torch.ones(2).to(torch.float8_e5m2)}
    state = {**tensors, "list": [torch.ones(1), {"n": 1, "m": 1}], "values": (torch.ones(2), {1}, None), "none": None}
    shardckpt.save({**state, "empty": torch.ones(0, 2)}, run)
    assert shardckpt.convert(run, out := tmp_path / "out", to="dcp").bytes_written < 1.01 * tied.nbytes
    dcp_to_torch_save(out, tmp_path / "all.pt")
    assert_same(torch.load(tmp_path / "all.pt"), {**state, "empty": torch.ones(0, 2)})
    shardckpt.convert(out, tmp_path / "back")
    assert_same(shardckpt.read(tmp_path / "back", keys=list(state)), state)
    with pytest.raises(shardckpt.UsageError, match="--force"):
        shardckpt.convert(run, out, to="dcp")
    shardckpt.convert(run, out, to="dcp", only=["scalar"], force=True)
    assert list(dcp.FileSystemReader(out).read_metadata().state_dict_metadata) == ["scalar"]


def test_opaque_entries_go_back_as_they_came(run, tmp_path):
    state = {"amount": decimal.Decimal("1.5"), "sparse": torch.eye(2).to_sparse()}
    dcp.save(state, storage_writer=Writer(run))
    shardckpt.convert(run, tmp_path / "copy")
    shardckpt.convert(tmp_path / "copy", tmp_path / "out", to="dcp")
    metadata = dcp.FileSystemReader(tmp_path / "out").read_metadata()
    assert metadata.state_dict_metadata["sparse"].size == (2, 2)
    dcp.load(target := {"amount": None}, checkpoint_id=tmp_path / "out")
    assert target["amount"] == state["amount"]


def test_what_dcp_cannot_take_is_refused(run, tmp_path):
    shardckpt.save({"a": {"b": 1}, "a.b": 2}, run)
    with pytest.raises(shardckpt.UnsupportedError, match="dotted name a.b"):
        shardckpt.convert(run, tmp_path / "out", to="dcp")
    flip(shards(shardckpt.save({"w": torch.ones(9)}, run).path)[0])
    with pytest.raises(shardckpt.DamagedError):
        shardckpt.convert(run, tmp_path / "out", to="dcp")
    assert names(tmp_path) == ["run"]
