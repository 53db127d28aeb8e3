"""Live DeepSpeed engines: exact continuation under every option, and refusal of what is not supported."""

import logging

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.setups import Model, build, tokens
from support.trees import assert_same

import shardckpt

pytest.importorskip("deepspeed")
compiles_adam = pytest.mark.xdist_group("fused")  # or a second worker would wait for the compiler too


def continues_exactly(kinds, root):
    for kind in kinds:
        first, fresh, stepped = (build(kind, seed) for seed in range(3))
        first.train(range(3))
        shardckpt.save(first.target, root / kind, **({} if "zero" in kind else {"step": 3}))
        expected = first.train(range(3, 6))
        stepped.train([9])
        for setup in (fresh, stepped):
            assert shardckpt.resume(setup.target, root / kind) == 3
            assert setup.train(range(3, 6)) == expected, kind
            shardckpt.save(setup.target, root / f"{kind}-resumed", step=6)
        shardckpt.save(first.target, root / kind, step=6)
        for checkpoint in shardckpt.checkpoints(root / f"{kind}-resumed"):
            assert_same(shardckpt.read(checkpoint.path), shardckpt.read(root / kind), kind)
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "world, kinds",
    [
        (2, "zero0 zero0+bf16 zero0+fp16 zero1 zero1+bf16+acc32 zero1+fp16+accumulate"),
        (3, "zero2+robin zero2+bf16+offload zero2+fp16 zero2+bf16+robin+accumulate"),
        (2, "zero3 zero3+bf16+subgroups zero3+fp16+init zero3+bf16+offload+offload_params zero3+offload+subgroups"),
        pytest.param(
            2,
            "zero0+fused zero0+fp16+fused zero2+fused zero3+bf16+fused zero2+bf16+fused+offload zero3+fused+offload",
            marks=compiles_adam,
        ),
        (2, "ddp fsdp tp"),
        (4, "hsdp fsdp+tp"),
    ],
)
def test_training_continues_bit_for_bit_at_the_same_topology(tmp_path, world, kinds):
    assert on_ranks(world, continues_exactly, kinds.split(), tmp_path) == [True] * world


def save_after_two_steps(kind, run):
    setup = build(kind, 0)
    setup.train(range(2))
    shardckpt.save(setup.target, run)
    return {name: parameter.detach().clone() for name, parameter in setup.engine.module.named_parameters()}


@pytest.mark.slow
def test_round_robin_gives_the_state_of_the_plain_layout(tmp_path):
    """DeepSpeed's own gathering is wrong under round robin, so the same training without it is the reference."""
    weights = on_ranks(2, save_after_two_steps, "zero2+robin", tmp_path / "robin")[0]
    on_ranks(2, save_after_two_steps, "zero2", tmp_path / "plain")
    found = shardckpt.read(tmp_path / "robin")["optimizer"]["state"]
    assert_same(found, shardckpt.read(tmp_path / "plain")["optimizer"]["state"])
    assert all(torch.equal(fields["master"], weights[key.removeprefix("model.")]) for key, fields in found.items())


def between_fused_and_torch_adam(run):
    setups = [build(kind, seed) for seed, kind in enumerate(("zero2+fused", "ddp", "zero3+fused+offload"))]
    setups[0].train([0])
    for step in (1, 2):
        source, target = setups[step - 1 : step + 1]
        shardckpt.save(source.target, run, step=step)
        shardckpt.resume(target.target, run)
        assert_same(target.gathered(), source.gathered())
        target.train([step])
    return target.gathered()["up.weight"]["step"]


@compiles_adam
@pytest.mark.slow
def test_fused_and_torch_adam_take_over_from_each_other(run):
    assert on_ranks(2, between_fused_and_torch_adam, run) == [3, 3]


def counters_and_own_values(run):
    first, second = build("zero2+fp16", 0), build("zero3+fp16", 1)
    first.train(range(5))
    shardckpt.save({"engine": first.engine, "epoch": 7, "seen": dist.get_rank()}, run)
    target = {"engine": second.engine, "epoch": 0, "seen": None}
    shardckpt.resume(target, run)
    assert (target["epoch"], target["seen"]) == (7, dist.get_rank())
    return [
        (e.global_steps, e.global_samples, e.optimizer.cur_scale, e.get_lr()) for e in (first.engine, second.engine)
    ]


def test_counters_loss_scale_and_own_values_cross_stages(run):
    saved, loaded = on_ranks(2, counters_and_own_values, run)[0]
    assert saved == loaded and saved[:2] == (5, 20) and saved[2] > 16


def weights_alone(run, kind):
    torch.manual_seed(5)
    model = Model()
    shardckpt.save(model, run)
    setup = build(kind, 0)
    setup.train([0])
    with pytest.raises(shardckpt.UsageError, match="Pass the engine"):
        shardckpt.load(setup.engine.module, run)
    shardckpt.load(setup.engine, run, strict=False)
    assert_same(setup.gathered()["up.weight"]["value"], model.up.weight)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zero2+bf16", "zero3+bf16"])
def test_loading_weights_alone_sets_the_masters(run, kind):
    assert on_ranks(2, weights_alone, run, kind) == [True, True]


def before_the_first_step(run):
    first, second = build("zero2", 0), build("zero2", 1)
    shardckpt.save(first.engine, run)
    second.train([5])
    assert shardckpt.resume(second.engine, run) == 0
    return first.train(range(3)) == second.train(range(3))


@pytest.mark.slow
def test_a_checkpoint_from_before_the_first_step_clears_the_moments(run):
    assert on_ranks(2, before_the_first_step, run) == [True, True]


def mid_accumulation(run):
    said = []
    logging.getLogger("shardckpt").addFilter(lambda record: said.append(record.getMessage()))
    engine = build("zero2+accumulate", 0).engine
    engine.backward(engine(tokens(0, 0)))
    engine.step()
    shardckpt.save(engine, run)
    shardckpt.resume(engine, run)
    return [text for text in said if "middle of gradient accumulation" in text]


@pytest.mark.slow
def test_a_save_in_the_middle_of_accumulation_says_that_it_is_not_exact(run):
    assert len(on_ranks(1, mid_accumulation, run)[0]) == 2


def stage3_alone(run):
    engine = build("zero3", 0).engine
    with pytest.raises(shardckpt.RankError, match="Every rank that holds a part"):
        shardckpt.save(engine, run, alone=True)


@pytest.mark.slow
def test_one_rank_cannot_save_its_partition_as_if_it_were_the_model(run):
    on_ranks(2, stage3_alone, run)
    assert not run.exists()


def with_a_skipped_layer(run):
    first, second = build("zero2", 0), build("zero3", 1)
    first.train(range(2))
    shardckpt.save(first.engine, run)
    second.train([0])
    before = second.gathered()["gate.weight"]["value"]
    shardckpt.load(second.engine, run, skip=["model.gate"])
    after = second.gathered()
    assert_same([after["up.weight"], after["gate.weight"]["value"]], [first.gathered()["up.weight"], before])
    return bool(after["gate.weight"]["exp_avg"].any())


@pytest.mark.slow
def test_a_skipped_layer_keeps_its_weights_and_starts_its_moments_afresh(run):
    assert on_ranks(2, with_a_skipped_layer, run) == [False, False]
