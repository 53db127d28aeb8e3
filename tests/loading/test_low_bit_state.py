"""TorchAO's low-bit optimizers, which quantize each rank's part on its own, and only where its size suits them."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.files import DATA
from support.forgery import Forgery
from support.rank_states import warnings_of
from support.ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardckpt
from shardckpt.integrations.dcp import Reader, Writer

optim = pytest.importorskip("torchao.optim")
pytestmark = pytest.mark.slow
KINDS = ("AdamW8bit", "AdamW4bit", "AdamWFp8")
EVEN = (128, 128)
QUANTIZED_ON_ONE_OF_TWO = [(511, 33), (1, 4096)]


def build(kind, shape, layout="rows", device="cpu", dtype=None, bias=True):
    torch.compile = lambda function, **_: function
    torch.manual_seed(0)
    model, ranks = nn.Linear(*reversed(shape), bias, device, dtype), torch.arange(dist.get_world_size())
    if layout in ("rows", "columns"):
        axis = int(layout == "columns")
        fully_shard(model, mesh=DeviceMesh("cpu", ranks), shard_placement_fn=lambda p: Shard(min(axis, p.dim() - 1)))
    elif layout == "replicas":  # transposed, so that a part's place does not follow from its rank
        fully_shard(model, mesh=DeviceMesh("cpu", ranks.view(2, 2).T, mesh_dim_names=("replica", "part")))
    return {"model": model, "optimizer": getattr(optim, kind)(model.parameters(), lr=0.1)}


def train(state, steps=2):
    model, losses = state["model"], []
    for _ in range(steps):
        inputs = torch.randn(4, model.in_features, generator=torch.Generator().manual_seed(0))
        (loss := model(inputs.to(model.weight.dtype)).square().mean()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def local_moments(state):
    fields = state["optimizer"].state[state["model"].weight]
    return [each._local_tensor if type(each) is DTensor else each for each in (fields["exp_avg"], fields["exp_avg_sq"])]


def moments(state):
    """The whole tensors, with the values that the next step would see."""
    weight = state["model"].weight
    values = [each if type(each) is torch.Tensor else each.dequantize() for each in local_moments(state)]
    if type(weight) is DTensor:
        whole = {"shape": weight.shape, "stride": weight.stride()}
        values = [DTensor.from_local(v, weight.device_mesh, weight.placements, **whole).full_tensor() for v in values]
    return torch.stack(values)


def save_each(root, shape, layout):
    found = {}
    for kind in KINDS:
        train(state := build(kind, shape, layout))
        shardckpt.save(state, root / kind)
        train(state)
        pending = shardckpt.save_async(state, root / kind, overlap=True)
        found[kind] = moments(state), train(state)
        pending.result()
    return found


def load_each(root, shape, layout, saved):
    """Whether this rank's state stayed quantized, whether it warned, and whether training went on as without a stop."""
    outcomes = set()
    for kind in KINDS:
        train(stepped := build(kind, shape, layout))
        for state in (build(kind, shape, layout), build(kind, shape, layout, "meta"), stepped):
            has_warned = "cuts through the blocks" in warnings_of(shardckpt.load, state, root / kind)
            assert torch.equal(moments(state), saved[kind][0])
            is_quantized = type(local_moments(state)[0]) is not torch.Tensor
            shardckpt.save(state, again := root / f"{kind} again")
            outcomes.add((is_quantized, has_warned, (losses := train(state)) == saved[kind][1]))
        train(other := build(kind, shape, layout))
        shardckpt.load(other, again)
        assert train(other) == losses
        dist.barrier()
    return outcomes


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "rows"), (1, "plain")),
        ((1, "plain"), (2, "rows")),
        ((1, "rows"), (2, "rows")),
        ((2, "rows"), (4, "rows")),
        ((4, "replicas"), (4, "rows")),
    ],
    ids=str,
)
def test_whole_blocks_move_as_they_are(tmp_path, before, after):
    shape = (64, 128) if after[0] == 4 else EVEN  # the optimizer itself would leave a quarter of that one plain
    saved = on_ranks(before[0], save_each, tmp_path, shape, before[1])[0]
    assert on_ranks(after[0], load_each, tmp_path, shape, after[1], saved) == [{(True, False, True)}] * after[0]


@pytest.mark.parametrize(
    ("shape", "after"), [((512, 33), (3, "rows")), (EVEN, (2, "columns")), ((511, 33), (1, "plain"))], ids=str
)
def test_blocks_that_are_cut_give_their_values(tmp_path, shape, after):
    saved = on_ranks(2, save_each, tmp_path, shape, "rows")[0]
    outcomes = on_ranks(after[0], load_each, tmp_path, shape, after[1], saved)
    assert {outcome[:2] for outcome in set.union(*outcomes)} == {(False, True)}


def resume_unevenly(root, shape):
    return load_each(root, shape, "rows", save_each(root, shape, "rows"))


@pytest.mark.parametrize("shape", QUANTIZED_ON_ONE_OF_TWO, ids=str)
def test_state_that_only_some_ranks_quantize_continues_bit_for_bit(tmp_path, shape):
    assert on_ranks(2, resume_unevenly, tmp_path, shape) == [{(True, False, True)}, {(False, False, True)}]


def save_both(root):
    for kind in KINDS:
        train(state := build(kind, EVEN))
        shardckpt.save(state, root / kind)
        dcp.save(dict(enumerate(get_state_dict(*state.values()))), checkpoint_id=root / "dcp" / kind)


def resume_both(root):
    for kind in KINDS:
        theirs = build(kind, EVEN)
        dcp.load(found := dict(enumerate(get_state_dict(*theirs.values()))), checkpoint_id=root / "dcp" / kind)
        set_state_dict(*theirs.values(), model_state_dict=found[0], optim_state_dict=found[1])
        shardckpt.load(ours := build(kind, EVEN), root / kind)
        assert torch.equal(moments(ours), moments(theirs)) and train(ours) == train(theirs)


def test_it_reshards_as_dcp_does(tmp_path):
    on_ranks(2, save_both, tmp_path)
    on_ranks(4, resume_both, tmp_path)


def resume_through_dcp(root, shape):
    for kind in KINDS:
        train(saved := build(kind, shape))
        whole = Application(saved).state_dict()
        dcp.save(whole, storage_writer=Writer(root / kind))
        dcp.save(whole, checkpoint_id=root / "dcp" / kind)
        expected = moments(saved), train(saved)
        for reader in (dcp.FileSystemReader(root / "dcp" / kind), Reader(root / kind)):
            train(loaded := build(kind, shape), 1)
            dcp.load(found := Application(loaded).state_dict(), storage_reader=reader)
            Application(loaded).load_state_dict(found)
            assert torch.equal(moments(loaded), expected[0]) and train(loaded) == expected[1]


@pytest.mark.parametrize("shape", QUANTIZED_ON_ONE_OF_TWO, ids=str)
def test_dcp_s_writer_takes_state_that_only_some_ranks_quantize(tmp_path, shape):
    on_ranks(2, resume_through_dcp, tmp_path, shape)


def save_in(root, dtype):
    train(state := build(KINDS[0], EVEN, "plain", dtype=dtype))
    local_moments(state)[1].scale.mul_(1e-9)  # too small for float16
    shardckpt.save(state, root)
    return moments(state)


def load_in(root, layout, dtype):
    shardckpt.load(state := build(KINDS[0], EVEN, layout, dtype=dtype), root)
    local = local_moments(state)[0]
    return moments(state), (local if local._base is None else local._base).dtype


@pytest.mark.parametrize(
    ("saved", "layout", "loaded"), [(torch.bfloat16, "rows", torch.float32), (torch.float16, "columns", torch.float16)]
)
def test_a_narrow_parameter_does_not_narrow_its_state(run, saved, layout, loaded):
    """torch.compile cannot trace a float32 view of a state that shows another dtype."""
    expected = on_ranks(1, save_in, run, saved)[0]
    found, dtype = on_ranks(2, load_in, run, layout, loaded)[0]
    assert torch.equal(found, expected) and dtype == torch.float32


class Application:
    """The wrapper of DCP's tutorial."""

    def __init__(self, state):
        self.parts = state.values()

    def state_dict(self):
        return dict(enumerate(get_state_dict(*self.parts)))

    def load_state_dict(self, found):
        set_state_dict(*self.parts, model_state_dict=found[0], optim_state_dict=found[1])


class OptimizerAlone:
    def __init__(self, state):
        self.state_dict, self.load_state_dict = state["optimizer"].state_dict, state["optimizer"].load_state_dict


def resume_inside_objects(run, shape):
    for target in (lambda s: {"all": Application(s)}, lambda s: {"model": s["model"], "rest": OptimizerAlone(s)}):
        for kind in KINDS:
            saved, loaded = (build(kind, shape, bias=False) for _ in range(2))
            train(saved), train(loaded, 1)
            shardckpt.save(target(saved), run)
            shardckpt.load(target(loaded), run)
            assert torch.equal(moments(loaded), moments(saved)) and train(loaded) == train(saved)


@pytest.mark.parametrize("shape", [EVEN, QUANTIZED_ON_ONE_OF_TWO[0]], ids=str)
def test_it_resumes_inside_another_object_s_state(run, shape):
    on_ranks(2, resume_inside_objects, run, shape)


def resume_a_new_optimizer_inside_an_object(run, layout):
    for kind in KINDS:
        saved, loaded = (build(kind, EVEN, layout) for _ in range(2))
        train(saved)
        shardckpt.save({"model": saved["model"], "rest": OptimizerAlone(saved)}, run)
        warnings = warnings_of(shardckpt.load, {"model": loaded["model"], "rest": OptimizerAlone(loaded)}, run)
        assert not warnings and train(loaded) == train(saved)


@pytest.mark.parametrize(("world", "layout"), [(1, "plain"), (2, "rows")])
def test_a_new_optimizer_inside_an_object_resumes(run, world, layout):
    on_ranks(world, resume_a_new_optimizer_inside_an_object, run, layout)


def load_another_rank_s_part(run):
    train(state := build(KINDS[0], EVEN))
    moment = {"moment": state["optimizer"].state[state["model"].weight]["exp_avg"]}
    if not dist.get_rank():
        shardckpt.save(moment, run, alone=True)
    dist.barrier()
    if dist.get_rank():
        with pytest.raises(shardckpt.MismatchError, match="holds no .*DTensor with these settings"):
            shardckpt.load(moment, run, alone=True)


def test_a_part_is_not_taken_for_another(run):
    on_ranks(2, load_another_rank_s_part, run)


def load_from_1_1_4(run):
    """It has no record of where each part lies."""
    state = build(KINDS[0], (2, 4096))
    if dist.get_world_size() == 2:
        shardckpt.load(state, run)
        assert type(local_moments(state)[0]) is not torch.Tensor
        assert moments(state)[:, :, 0].flatten().tolist() == pytest.approx([-7.9644, 14.6091, 7.0318, 23.6383], 1e-4)
        assert moments(state).double().sum().item() == pytest.approx(50302.0799)
    else:
        with pytest.raises(shardckpt.MismatchError, match="world size was 2"):
            shardckpt.load(state, run)


@pytest.mark.parametrize("world", [1, 2])
def test_state_that_1_1_4_saved_loads_where_it_is_split_alike(run, world):
    on_ranks(world, load_from_1_1_4, shutil.copytree(DATA / "release-1.1.4" / "low-bit", run))


def load_forged_boxes(run):
    train(state := build(KINDS[0], EVEN))
    forgery = Forgery(shardckpt.save(state, run).path)

    def forge(node, boxes):
        if isinstance(node, list):
            if "boxes" in node:
                node[node.index("boxes") + 1] = boxes
            for child in node:
                forge(child, boxes)

    for offset, size in (((-1, 0), EVEN), ((1, 0), EVEN), ((0,), EVEN), ((0, 0), (1 << 40, 128)), (("a", 0), EVEN)):
        forge(forgery.contents["tree"], ["tuple", ["tuple", ["tuple", *offset], ["tuple", *size]]])
        forgery.write()
        with pytest.raises((shardckpt.DamagedError, shardckpt.MismatchError)):
            shardckpt.load(build(KINDS[0], EVEN), run)


def test_boxes_that_do_not_fit_are_refused(run):
    on_ranks(1, load_forged_boxes, run)
