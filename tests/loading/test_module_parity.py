"""After load, a module is as after its own load_state_dict."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.trees import assert_same, frozen, network, take_step
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import shardckpt
from shardckpt.frameworks.dtensor import kind

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH = torch.linspace(-1, 1, 32).view(4, 8)


class Scale(nn.Module):
    def __init__(self, name="scale"):
        super().__init__()
        self.register_parameter(name, nn.Parameter(torch.rand(3) + 1))

    def forward(self, _):
        return sum(parameter.square() for parameter in self.parameters())


class LogScale(Scale):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}scale"] = state[f"{prefix}scale"].log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class OnceGamma(Scale):
    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}gamma" in state:
            state[f"{prefix}scale"] = state.pop(f"{prefix}gamma")
        super()._load_from_state_dict(state, prefix, *rest)


class Memory(nn.Module):
    """The data decides the shape of its parameter."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(rows, 2))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.rows.data = torch.empty_like(state[f"{prefix}rows"])
        super()._load_from_state_dict(state, prefix, *rest)


class RenamesAtTheTop(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key.replace("old", "0"): value for key, value in state.items()}, strict)


def forgiving():
    model = nn.Sequential(Scale(), Scale())
    model.register_load_state_dict_post_hook(
        lambda _, names: names.missing_keys.clear() or names.unexpected_keys.clear()
    )
    return model


def observed(scale, convert):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 4), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model)
    if scale:
        model(BATCH * scale)
    return quantization.convert(model.eval()) if convert else model


def scalar_buffer(value):
    module = nn.Module()
    module.register_buffer("count", value)
    return module


def without_batch_count():
    norm = nn.BatchNorm1d(3)
    norm._version, norm.num_batches_tracked = 1, None
    return norm


PAIRS = {
    "a migration": (Scale, LogScale),
    "no migration": (LogScale, LogScale),
    "a renaming hook": (lambda: Scale("gamma"), OnceGamma),
    "a shape from the data": (lambda: Memory(5), lambda: Memory(0)),
    "observers": (lambda: observed(1, False), lambda: observed(0, False)),
    "int8 layers": (lambda: observed(1, True), lambda: observed(2, True)),
    "lazy layers": (
        lambda: nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3)),
        lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
    ),
    "an old weight norm": (
        lambda: nn.utils.weight_norm(nn.Linear(8, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)),
    ),
    "a spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(8, 3)),) * 2,
    "an old batch norm": (without_batch_count, lambda: nn.BatchNorm1d(3)),
    "an old scalar": (lambda: scalar_buffer(torch.ones(1)), lambda: scalar_buffer(torch.zeros(()))),
    "a forgiving hook": (lambda: nn.ModuleDict({"0": Scale(), "gone": Scale()}), forgiving),
}
WRAPPERS = {"bare": lambda module: module, "checkpointed": checkpoint_wrapper, "compiled": torch.compile}


@pytest.mark.parametrize("converted", [False, True], ids=["saved", "converted"])
@pytest.mark.parametrize("name", PAIRS)
def test_a_load_equals_load_state_dict(tmp_path, run, name, converted):
    def nested(make, seed):
        torch.manual_seed(seed)
        return nn.ModuleDict({"plain": nn.Linear(2, 2), "odd": make()})

    saved, stock, ours = nested(PAIRS[name][0], 0), nested(PAIRS[name][1], 1), nested(PAIRS[name][1], 1)
    torch.save(saved.state_dict(), tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run) if converted else shardckpt.save(saved, run)
    stock.load_state_dict(torch.load(tmp_path / "in.pt"))
    assert shardckpt.load(ours, run).skipped == ()
    assert_same(frozen(ours), frozen(stock), exact_types=False)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["a migration", "no migration", "a renaming hook"])
def test_hooks_get_their_names_and_versions_inside_wrappers(run, name, wrapper):
    saved, stock, ours = (make() for make in (*PAIRS[name], PAIRS[name][1]))
    stock.load_state_dict(saved.state_dict())
    shardckpt.save(nn.Sequential(saved), run)
    shardckpt.load(nn.Sequential(WRAPPERS[wrapper](ours)), run)
    assert_same(frozen(ours), frozen(stock))


def test_a_module_s_own_load_state_dict_may_take_other_names(run):
    shardckpt.save(saved := nn.ModuleDict({"old": Scale()}), run)
    shardckpt.load(target := RenamesAtTheTop(Scale()), run)
    assert_same(target[0].scale, saved["old"].scale)


def test_names_that_a_hook_does_not_take_are_still_reported(run):
    shardckpt.save(nn.Sequential(Scale(), Scale("beta")), run)
    with pytest.raises(shardckpt.MismatchError, match=r"(?s)1\.scale: not in the checkpoint.*1\.beta: not in the t"):
        shardckpt.load(nn.Sequential(Scale(), OnceGamma()), run)
    assert len(shardckpt.load(nn.Sequential(Scale(), OnceGamma()), run, strict=False).skipped) == 2
    with pytest.raises(shardckpt.MismatchError, match="no name matches"):
        shardckpt.load(RenamesAtTheTop(nn.Linear(1, 1)), run, strict=False)


def test_optimizer_state_follows_a_name_that_a_hook_changes(run):
    states = [{"model": m, "optimizer": torch.optim.Adam(m.parameters())} for m in (Scale("gamma"), OnceGamma())]
    take_step(**states[0])
    shardckpt.save(states[0], run)
    shardckpt.load(states[1], run)
    assert_same(*(frozen(state["optimizer"]) for state in states))


@pytest.mark.parametrize("same_wrappers", [True, False])
def test_a_converted_file_loads_whatever_wrappers_its_writer_had(tmp_path, run, same_wrappers):
    def wrapped(model):
        model[0], model[3] = torch.compile(model[0]), checkpoint_wrapper(torch.compile(model[3]))
        return torch.compile(nn.DataParallel(model))

    torch.save(wrapped(network(0)).state_dict(), tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run)
    layers = list(target := network(1))
    shardckpt.load(wrapped(target) if same_wrappers else target, run)
    assert_same(frozen(nn.Sequential(*layers)), frozen(network(0)))


@pytest.mark.slow
def test_a_4_bit_layer_cannot_take_other_scales_and_says_so(run):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def layer(factor):
        torch.manual_seed(0)
        made = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compress_statistics=False)
        made.weight.data.mul_(factor)
        return made.to("cpu")

    shardckpt.save(layer(1), run)
    assert shardckpt.load(layer(1), run).skipped == ()  # as when QLoRA resumes on the same base
    with pytest.raises(shardckpt.MismatchError, match="absmax"):
        shardckpt.load(layer(3), run)


def offloaded_from_meta(run):
    shardckpt.save(saved := network(0), run)
    with torch.device("meta"):
        model = network(1)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)), offload_policy=CPUOffloadPolicy(pin_memory=False))
    kind.home_device = lambda _: "cuda"  # as on a mesh of GPUs
    shardckpt.load(model, run)
    assert_same(model[0].weight.full_tensor(), saved[0].weight)


def test_fsdp2_with_cpu_offload_gets_its_memory_on_the_cpu(run):
    on_ranks(2, offloaded_from_meta, run)


def test_an_override_that_returns_nothing_hides_no_missing_name(run):
    class Silent(nn.Linear):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict(state, strict)

    shardckpt.save(Silent(2, 2, bias=False), run)
    with pytest.raises(shardckpt.MismatchError, match="model.bias"):
        shardckpt.load(Silent(2, 2), run)


def test_an_override_need_not_take_strict(run):
    class Bare(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict(state)

    shardckpt.save(saved := Bare(2, 2), run)
    shardckpt.load(target := Bare(2, 2), run)
    assert torch.equal(target.weight, saved.weight)


@pytest.mark.parametrize("saving, loading", [({}, {"skip": ["model.bias"]}), ({"trainable_only": True}, {})])
def test_a_hook_changes_nothing_that_is_not_loaded(run, saving, loading):
    model = nn.Linear(2, 2)
    before = model.bias.requires_grad_(False).clone()
    model._register_load_state_dict_pre_hook(lambda state, *_: state.update({k: v * 2 for k, v in state.items()}))
    shardckpt.save(model, run, **saving)
    shardckpt.load(model, run, **loading)
    assert torch.equal(model.bias, before)


@pytest.mark.parametrize("other", [{"out_features": 3}, {"out_features": 2, "bias": False}])
def test_a_mismatch_under_weight_norm_is_found_before_anything_changes(run, other):
    def model(**options):
        return nn.Sequential(nn.Linear(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, **options)))

    shardckpt.save(model(**other), run)
    with pytest.raises(shardckpt.MismatchError, match="Nothing was changed"):
        shardckpt.load(model(out_features=2), run)
