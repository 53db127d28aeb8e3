"""Writer and Reader without a process group. The right answer is what DCP's own storage gives."""

import argparse
import collections
import copy
import datetime
import decimal
import io
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.files import DAMAGE, file_of_kind, flip, shards
from support.runs import steps
from support.trees import assert_same, blank, network, state_dicts, take_step, tensors, training_state
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map

import shardckpt
from shardckpt.cli.inspect import describe
from shardckpt.integrations.dcp import Reader, Writer
from shardckpt.storage.location import locate

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
Point = collections.namedtuple("Point", "x y")
PLAIN = {
    "numbers": [1, 2.5, None, True, 1 << 70, 1j],
    "text": "a",
    "blob": b"\0\xff",
    "in a tuple": (torch.tensor([3]), {"k": {1, 2}}, collections.deque([1], 4)),
    "array": np.arange(2000.0),
    "kinds": (torch.bfloat16, torch.Size([2]), np.float32(2), argparse.Namespace(a=1)),
}
OTHER = {"decimal": decimal.Decimal("1.5"), "point": Point(1, 2), "surrogate": "\ud800", "large": bytes(17 << 20)}


def save(state, run, planner=None, **options):
    dcp.save(state, storage_writer=(writer := Writer(run, **options)), planner=planner)
    return writer.result


def load(state, run, planner=None, **options):
    dcp.load(state, storage_reader=(reader := Reader(run, **options)), planner=planner)
    return reader


def failure(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*arguments, **options)
    return caught.value.failures[0][0]


def both_ways(state, make_target, run, saver=lambda: None, loader=lambda: None):
    dcp.save(state, checkpoint_id=run.with_name("stock"), planner=saver())
    dcp.load(expected := make_target(), checkpoint_id=run.with_name("stock"), planner=loader())
    save(state, run, saver())
    load(found := make_target(), run, loader())
    assert shardckpt.verify(run).ok
    return found, expected


def test_every_kind_of_entry_comes_back_as_from_the_stock_storage(run):
    nested = {"a": [torch.ones(2), {"b": torch.ones(0, 3), 7: torch.tensor(2)}, 5], "t": {}}
    state = {**PLAIN, **OTHER, **nested, "strided": torch.arange(6.0).view(2, 3).t()}

    def target():
        zeros = tree_map(lambda leaf: torch.zeros_like(torch.as_tensor(leaf)) if torch.is_tensor(leaf) else 0, nested)
        return {**dict.fromkeys(PLAIN | OTHER), **zeros, "strided": torch.zeros(2, 3, dtype=torch.float64).t()}

    assert_same(*both_ways(state, target, run))
    read = shardckpt.read(run)
    assert list(read) == [key for key in state if key != "t"]
    assert_same({key: read[key] for key in PLAIN}, PLAIN)
    assert_same(read["a"], [torch.ones(2), {"b": torch.ones(0, 3), "7": torch.tensor(2)}, 5])
    assert {read[key].type_name for key in OTHER} == {"opaque bytes"}
    shown = {entry["key"]: entry.get("value") for entry in describe(locate(run), None)["entries"]}
    assert (shown["text"], shown["decimal"]) == ("'a'", "<opaque bytes, kept as data>")
    ours, stock = Reader(run).read_metadata(), dcp.FileSystemReader(run.with_name("stock")).read_metadata()
    assert ours.state_dict_metadata.keys() == stock.state_dict_metadata.keys()


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_only_a_load_through_dcp_unpickles(run, tmp_path):
    save({"trap": Trap(sprung := tmp_path / "sprung"), "w": torch.ones(2)}, run)
    shardckpt.read(run)
    with pytest.raises(shardckpt.MismatchError, match="opaque bytes"):
        shardckpt.load({"trap": None}, run)
    for to in ("run", "pt", "dcp"):
        shardckpt.convert(run, tmp_path / f"as-{to}", to=to)
    torch.load(tmp_path / "as-pt", weights_only=False)
    flip(shards(next((tmp_path / "as-run").iterdir()))[0])
    assert isinstance(failure(load, {"trap": None}, tmp_path / "as-run"), shardckpt.DamagedError)
    assert not sprung.exists()
    load({"trap": None}, run)
    assert sprung.exists()


def test_a_planner_that_does_not_flatten(run):
    state = {"a.b": torch.ones(3), "config": {"depth": 2, "scale": torch.ones(1)}, "list": [{"x": 1}]}
    found, expected = both_ways(
        state,
        lambda: {"a.b": torch.zeros(3), "config": None, "list": None},
        run,
        lambda: dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
    )
    assert_same([found, expected], [state, state])


class Encoding(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return -value if torch.is_tensor(value) else io.BytesIO(str(value).encode())


class Decoding(dcp.DefaultLoadPlanner):
    """It lends one buffer for all tensors."""

    buffer = torch.empty(50_000)

    def load_bytes(self, item, value):
        self.original_state_dict[item.dest_index.fqn] = value.read()

    def resolve_tensor(self, item):
        return self.buffer

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(tensor * 2)


def test_planners_that_transform_are_obeyed(run):
    state = tensors(0)
    found, expected = both_ways({**state, "n": 5}, lambda: {**blank(state), "n": 0}, run, Encoding, Decoding)
    assert_same(found, expected)
    assert found["n"] == b"5" and torch.equal(found["t1"], -2 * state["t1"])


def test_data_of_a_planners_own_is_not_dropped_in_silence(run):
    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.planner_data["note"] = 1
            return plans, metadata

    assert "planner_data cannot be saved" in str(failure(save, tensors(0), run, Noting()))


def test_tensor_subclasses(run):
    wrapper = pytest.importorskip("torchao.float8.fsdp_utils").WeightWithDynamicFloat8CastTensor
    from torchao.optim.subclass_8bit import OptimState8bit

    def state(value):
        moment = OptimState8bit.zeros((4, 256)).copy_(torch.linspace(-1, 1, 1024).view(4, 256) * value)
        weight = wrapper(torch.full((4,), value), None, torch.float8_e4m3fn)
        return {"weight": weight, "moment": moment, "two": TwoTensor(torch.ones(2) * value, torch.ones(2) * -value)}

    with torch.serialization.safe_globals([TwoTensor]):
        found, expected = both_ways(state(3.0), lambda: state(0.0), run)
    for each in (found, expected):
        inner = [each["weight"]._tensor, each["moment"].codes, each["moment"].scale, each["two"].b]
        moment = state(3.0)["moment"]
        assert_same(inner, [torch.full((4,), 3.0), moment.codes, moment.scale, torch.full((2,), -3.0)])
    assert_same(shardckpt.read(run, keys="weight"), {"weight": torch.full((4,), 3.0)})


def test_tied_targets_of_other_saved_values_are_not_taken_for_damage(run):
    state = tensors(0, count=4, elements=1 << 20)
    save(state, run)
    load(dict.fromkeys(state, shared := torch.zeros(1 << 20)), run)
    assert any(torch.equal(shared, tensor) for tensor in state.values()) and shared._version
    assert shardckpt.checkpoints(run)[0].status == "committed"


def test_the_options_of_save(run, small_shards):
    state = tensors(0)
    for step, loss in enumerate((0.5, 0.1, 0.4, 0.3)):
        result = save(
            {**state, "step": step}, run, step=step, keep=1, metrics={"loss": loss}, keep_best={"min:loss": 1}
        )
    assert steps(run) == [1, 3] and result.step == 3 and result.bytes_reused > 600_000
    assert load({"step": None}, run, step="min:loss").step == 1
    save(state, run, step=4, compress=True, verify=True, pin="kept")
    seen = []
    load(target := blank(state), run, step="kept", progress=lambda *counts: seen.append(counts))
    assert_same(target, state)
    assert seen[-1][0] == seen[-1][1] > 0


def test_checkpoint_id_names_the_run_and_a_writer_can_be_pickled(run):
    dcp.save(
        state := tensors(0), checkpoint_id=run, storage_writer=pickle.loads(pickle.dumps(Writer("unused", step=2)))
    )
    dcp.load(target := blank(state), checkpoint_id=run, storage_reader=Reader("unused"))
    assert_same(target, state)


def test_mistakes(run):
    with pytest.raises(TypeError, match="'kept'"):
        Writer(run, kept=1)
    for options in ({"keep": 0}, {"step": -1}, {"timeout": 0}, {"trainable_only": True}):
        with pytest.raises(shardckpt.UsageError):
            Writer(run, **options)
    assert "is empty or does not exist" in str(failure(load, {"w": torch.ones(1)}, run))
    assert "meta device" in str(failure(save, {"w": torch.ones(1, device="meta")}, run))
    save({"w": torch.ones(1)}, run, step=1)
    assert "has no checkpoint of step 2" in str(failure(load, {"w": torch.ones(1)}, run, step=2))
    assert "Size mismatch" in str(failure(load, {"w": torch.ones(2)}, run))


@pytest.mark.parametrize("kind", ["shard", "index", "manifest"])
@pytest.mark.parametrize("damage", ["one bit flipped", "missing"])
def test_falls_back_past_damage(run, kind, damage):
    save({**tensors(1), "n": 1}, run, step=1)
    save({**tensors(2, count=4), "n": 2}, run, step=2)
    if kind == "manifest":  # its keys are not known then, so the next checkpoint is the one that DCP plans for
        save({**tensors(1), "n": 1}, run, step=1)
    DAMAGE[damage](file_of_kind(save({**tensors(3), "n": 3}, run, step=3).path, kind))
    reader = load(target := {**blank(tensors(1)), "n": 0}, run)
    assert_same(target, {**tensors(1), "n": 1})
    assert reader.step == 1 and "step-00000003" in reader.result.damaged[0]
    assert [each.status for each in shardckpt.checkpoints(run) if each.step == 2] == ["committed"]


def test_does_not_fall_back_to_other_shapes_or_from_a_named_step(run):
    save({"w": torch.ones(5), "n": 1}, run, step=1)
    flip(shards(save({"w": torch.ones(4), "n": 2}, run, step=2).path)[0])
    for options, text in (({}, "other keys or shapes (w)"), ({"step": 2}, "is corrupt")):
        error = failure(load, target := {"w": torch.zeros(4), "n": 0}, run, **options)
        assert isinstance(error, shardckpt.DamagedError) and text in str(error) and target["n"] == 0


def test_a_reader_stays_with_the_checkpoint_that_it_loaded(run):
    for step in (1, 2):
        path = save({"large": torch.full((1 << 20,), step), "small": torch.tensor(step)}, run, step=step).path
    flip(shards(path)[0])
    reader = load({"large": torch.zeros(1 << 20)}, run)
    dcp.load(target := {"small": torch.tensor(0)}, storage_reader=reader)
    assert target["small"] == reader.step == 1


def test_reads_what_save_wrote(run):
    def job(seed):
        model = network(seed)
        model.append(torch.nn.Linear(2, 2)).add_module("10", torch.nn.Linear(2, 2))
        model[-1].weight = model[-2].weight  # the first name, 4.weight, is not the smallest
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))}

    take_step(*(saved := job(0)).values())
    extra = {"day": datetime.date(2020, 1, 2), "point": Point(1, 2), "by_number": {3: "x"}}
    shardckpt.save({**saved, **extra}, run, step=1)
    target = job(1)
    state = dict(zip(target, get_state_dict(*target.values()), strict=True))
    load(state := {**state, "day": None, "point": Point(0, 0), "by_number": {"3": None}}, run)
    set_state_dict(*target.values(), model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same(state_dicts(target), state_dicts(saved))
    assert (state["day"], state["point"], state["by_number"]) == (extra["day"], extra["point"], {"3": "x"})


def test_load_takes_what_dcp_wrote(run):
    saved = training_state(0)
    save(copy.deepcopy(dict(zip(saved, get_state_dict(*saved.values()), strict=True))), run, step=4)
    assert shardckpt.resume(target := training_state(1, steps=0), run) == 4
    assert_same(state_dicts(target), state_dicts(saved))
