"""After load, an optimizer or scheduler is as after its own load_state_dict."""

from operator import itemgetter
from types import SimpleNamespace

import pytest
import torch
from support.ranks import on_ranks
from support.setups import DeepSpeed, build, whole
from support.trees import assert_same, frozen, network, state_dicts, take_step, training_state
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

import shardckpt
from shardckpt.loading.plan.tensors import LiveTensors


def with_optimizer(kind, model=None, **options):
    model = network() if model is None else model
    return {"model": model, "optimizer": kind(model.parameters(), **options)}


@pytest.mark.parametrize("hooked", [False, True])
def test_existing_state_is_filled_in_place(run, hooked):
    saved, target = (with_optimizer(optim.NAdam, network(seed), lr=torch.tensor(0.1 + seed)) for seed in (0, 1))
    for state in (saved, saved, target):
        take_step(**state)
    optimizer = target["optimizer"]
    if hooked:
        optimizer.register_load_state_dict_pre_hook(lambda *_: None)

    def addresses():
        fields = [optimizer.param_groups[0]["lr"], *(x for each in optimizer.state.values() for x in each.values())]
        return [tensor.data_ptr() for tensor in fields]

    before, kept = addresses(), [dict(fields) for fields in optimizer.state.values()]
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    assert addresses() == before and kept
    assert_same(state_dicts(target), state_dicts(saved))


@pytest.mark.parametrize("capturable", [False, True])
def test_a_capturable_optimizer_gets_its_scalars_beside_the_parameter(run, monkeypatch, capturable):
    take_step(**(saved := with_optimizer(optim.NAdam)))
    shardckpt.save(saved, run)
    target = with_optimizer(optim.NAdam, capturable=capturable)
    elsewhere = {id(p): torch.empty_like(p, device="meta") for p in target["model"].parameters()}
    monkeypatch.setattr(LiveTensors, "real", lambda _, tensor: elsewhere.get(id(tensor), tensor))
    monkeypatch.setattr("shardckpt.loading.fill.optimizers.usual.step_for", lambda *given: given[-1])
    shardckpt.load(target, run)
    assert {fields["mu_product"].is_meta for fields in target["optimizer"].state.values()} == {capturable}


def with_transposed_state(model):
    state = with_optimizer(optim.SGD, model)
    weight, basis = next(model.parameters()), torch.randn(2, 3, 4).permute(2, 0, 1)
    alike = torch.randn(weight.shape[::-1]).T
    helper = SimpleNamespace(basis=basis + 1)
    state["optimizer"].state[weight] = {"basis": basis, "alike": alike, "list": [basis * 2], "helper": helper}
    return state


@pytest.mark.parametrize("has_stepped", [False, True])
def test_transposed_state_keeps_its_strides_as_with_torch_save(run, has_stepped):
    shardckpt.save(saved := with_transposed_state(network(0)), run)
    target = with_optimizer(optim.SGD, network(1))
    if has_stepped:
        target["optimizer"].state[next(target["model"].parameters())] = {"basis": torch.zeros(4, 2, 3)}
    shardckpt.load(target, run)
    (old,), (new,) = (each["optimizer"].state.values() for each in (saved, target))
    for pick in (itemgetter("basis"), itemgetter("alike"), lambda x: x["list"][0], lambda x: x["helper"].basis):
        assert torch.equal(pick(new), pick(old)) and pick(new).stride() == pick(old).stride()


def test_state_that_was_laid_out_like_its_parameter_follows_the_new_one(run):
    saved = with_optimizer(optim.Adam, nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last))
    saved["model"](torch.ones(1, 3, 2, 2)).sum().backward()
    saved["optimizer"].step()
    shardckpt.save(saved, run)
    shardckpt.load(target := with_optimizer(optim.Adam, nn.Conv2d(3, 4, 2)), run)
    assert target["optimizer"].state[target["model"].weight]["exp_avg"].is_contiguous()


def test_setstate_and_hooks_run(run):
    calls = []

    class Counting(optim.SGD):
        def __setstate__(self, state):
            super().__setstate__(state)
            calls.append(len(self.state))

    take_step(**(saved := with_optimizer(Counting, momentum=0.9)))
    shardckpt.save(saved, run)
    shardckpt.load(target := with_optimizer(Counting, momentum=0.9), run)
    target["optimizer"].register_load_state_dict_pre_hook(lambda _, state: {**state, "state": {}})
    shardckpt.load(target, run)
    assert calls == [6, 0]


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("old, new", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float64)])
def test_state_takes_the_dtype_of_the_parameter_as_with_load_state_dict(tmp_path, run, old, new, converted):
    saved, stock, ours = (with_optimizer(optim.AdamW, network().to(dtype)) for dtype in (old, new, new))
    take_step(**saved)
    torch.save(state_dicts(saved), tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run) if converted else shardckpt.save(saved, run)
    for key in stock:
        stock[key].load_state_dict(frozen(saved[key]))
    shardckpt.load(ours, run)
    assert_same(state_dicts(ours), state_dicts(stock))
    if not converted:
        shardckpt.save({"optimizer": saved["optimizer"]}, run)
        shardckpt.load({"optimizer": (alone := optim.AdamW(network().to(new).parameters()))}, run)
        assert_same(frozen(alone), frozen(stock["optimizer"]))


def zero_into_bf16(run):
    (setup := build("zero2+bf16", 0)).train(range(1))
    shardckpt.save(setup.target, run)
    (plain := build("plain", 1)).model.bfloat16()
    shardckpt.load(plain.target, run)
    plain.train(range(1))
    return {(name, value.dtype) for fields in plain.optimizer.state.values() for name, value in fields.items()}


@pytest.mark.slow
def test_state_that_stepped_a_master_takes_the_dtype_of_a_plain_parameter(run):
    expected = {("step", torch.float32), ("exp_avg", torch.bfloat16), ("exp_avg_sq", torch.bfloat16)}
    assert on_ranks(1, zero_into_bf16, run) == [expected]


@pytest.mark.parametrize("how", ["absent", "skipped"])
def test_state_is_found_under_any_name_of_a_shared_parameter(run, how):
    def made():
        trunk = nn.Linear(6, 6)
        first, second = (nn.Sequential(trunk, nn.Linear(6, 2)) for _ in range(2))
        return {"a": first, "b": second, "optimizer": optim.Adam(second.parameters())}

    saved, target = made(), made()
    take_step(saved["b"], saved["optimizer"])
    shardckpt.save(saved, run)
    if how == "absent":
        del target["a"]
    shardckpt.load(target, run, skip=["a"] * (how == "skipped"))
    assert_same(frozen(target["optimizer"]), frozen(saved["optimizer"]))


def test_state_that_belongs_to_no_parameter_returns_and_is_exported(tmp_path, run):
    saved, target = training_state(), training_state(1)
    saved["optimizer"].state["average"] = {"loss": torch.ones(2)}
    saved["optimizer"].state["count"] = 3
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    shardckpt.convert(run, tmp_path / "out.pt")
    for found in (frozen(target["optimizer"]), torch.load(tmp_path / "out.pt")["optimizer"]):
        assert_same(found, frozen(saved["optimizer"]))


class RowMomentum(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.dim() == 2:
                rows, fields = parameter.grad.mean(1, keepdim=True), self.state[parameter]
                fields["rows"] = fields["rows"] + rows if fields else rows
                parameter.detach().sub_(fields["rows"] / 100)


def fsdp_state(name):
    torch.compile = lambda function, **_: function
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64)))
    if name == "RowMomentum":
        return with_optimizer(RowMomentum, model)
    return with_optimizer(getattr(pytest.importorskip("torchao.optim"), name), model)


def fsdp_step(state):
    state["model"](torch.ones(1, 64)).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return [whole(parameter) for parameter in state["model"].parameters()]


def continues_under_fsdp(run, name):
    saved, target = fsdp_state(name), fsdp_state(name)
    fsdp_step(saved)
    shardckpt.save(saved, run)
    expected = fsdp_step(saved)
    for _ in range(2):  # into a fresh optimizer, and into one that has state
        shardckpt.load(target, run)
        assert_same(fsdp_step(target), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "RowMomentum"])
def test_subclasses_and_factored_moments_under_fsdp2(run, name):
    on_ranks(2, continues_under_fsdp, run, name)


def test_fabric_s_wrappers_stay_in_step_with_what_they_wrap(run):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")

    def made(setup):
        model, optimizer = setup(*training_state(steps=0).values())
        return {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}

    def go_on(state):
        for _ in range(3):
            take_step(state["model"], state["optimizer"])
            state["scheduler"].step()
        return frozen(state["model"])

    go_on(saved := made(fabric.setup))
    shardckpt.save(saved, run, step=3)
    expected, wrapped = go_on(saved), made(fabric.setup)
    for target in (wrapped, wrapped, made(lambda *both: both)):
        shardckpt.resume(target, run)
        assert_same(go_on(target), expected)
    assert wrapped["optimizer"].param_groups is wrapped["optimizer"].optimizer.param_groups


def test_names_with_a_wrapper_s_inside_them_still_find_their_parameters(run):
    """Format 1's first writer kept a Fabric model's state under such names."""
    saved, target = training_state(), training_state(1)
    shardckpt.save(saved, run)
    tree = shardckpt.read(run)
    renamed = {key: key.replace("model.", "model._forward_module.") for key in tree["optimizer"]["state"]}
    tree["optimizer"]["state"] = {renamed[key]: fields for key, fields in tree["optimizer"]["state"].items()}
    tree["optimizer"]["param_groups"][0]["params"] = list(renamed.values())
    shardckpt.save(tree, run)
    shardckpt.load(target, run)
    assert_same(state_dicts(target), state_dicts(saved))


class Delayed(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.then = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        self.then.step()
        return self.then.get_last_lr()


@pytest.mark.filterwarnings("ignore")
def test_a_scheduler_inside_another_stays_a_scheduler(run):
    saved, target = (Delayed(optim.SGD(network().parameters())) for _ in range(2))
    inner = target.then
    saved.step()
    shardckpt.save({"scheduler": saved}, run)
    shardckpt.load({"scheduler": target}, run)
    assert target.then is inner and inner.state_dict() == saved.then.state_dict()


def test_likely_mistakes_warn(run, tmp_path, caplog):
    def warnings_of(target, source=run, **options):
        caplog.clear()
        shardckpt.load(target, source, **options)
        return caplog.text

    shardckpt.save({**(saved := training_state()), "epoch": 1}, run)
    torch.save(state_dicts(saved), tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", converted := tmp_path / "converted")
    assert warnings_of(training_state(), skip=["model.0", "epoch"]) == warnings_of(training_state(), converted) == ""
    assert "saved by AdamW, and loaded into Adam" in warnings_of(with_optimizer(optim.Adam))
    assert "optimizer: the state_dict() of an optimizer" in warnings_of(state_dicts(training_state(steps=0)))
    with pytest.raises(shardckpt.MismatchError, match="another kind of optimizer"):
        shardckpt.load(with_optimizer(optim.SGD), converted)


def with_autocast(run):
    options = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    saved, target = (DeepSpeed("zero0", seed, **options).engine for seed in (0, 1))
    scaler = saved.torch_autocast_z0_gradscaler
    scaler.load_state_dict({**scaler.state_dict(), "scale": 8.0})
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    return target.torch_autocast_z0_gradscaler.get_scale()


@pytest.mark.slow
def test_the_loss_scale_of_deepspeed_s_autocast_returns(run):
    assert on_ranks(1, with_autocast, run) == [8.0]


def test_groups_that_share_a_tensor_rate_each_get_their_own(run):
    def state():
        model = nn.Linear(2, 2)
        groups = [{"params": [model.weight]}, {"params": [model.bias]}]
        return {"model": model, "optimizer": torch.optim.AdamW(groups, lr=torch.tensor(0.25))}

    saved, target = state(), state()
    saved["optimizer"].param_groups[1]["lr"] = torch.tensor(0.5)
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    assert [group["lr"].item() for group in target["optimizer"].param_groups] == [0.25, 0.5]
