"""DeepSpeed's parallel layouts: exact on the same one, from our files and from its own, and resharded on another."""

import logging

import pytest
import torch
import torch.distributed as dist
from support.parallel_engines import Parallel, batch, continues_exactly, language_model
from support.ranks import on_ranks
from support.trees import assert_same

import shardckpt

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow
EAGER = {"TORCHDYNAMO_DISABLE": "1"}  # or Muon compiles its kernel


def each_continues(kinds, root):
    for kind in kinds:
        continues_exactly(kind, root / kind)


@pytest.mark.parametrize(
    "world, kinds",
    [
        pytest.param(
            2,
            "zero3+bf16 zero0+fp16 zero2+tp2+opaque zero1+pipe2+drifted zero0+pipe2+fp16 zero2+ep2",
            marks=pytest.mark.oldest,
        ),
        (2, "zero3+tp2+unmarked zero2+tp2+uneven zero0+tp2+adafactor zero1+tp2+drifted zero2+ulysses2 zero2+blocks"),
        (2, "zero0+pipe2+bf16 zero0+ep2 zero2+tp2+ep2 zero3+autoep2"),
        (3, "zero2+muon+bf16+robin zero1+muon+offload zero3+muon+allreduce+in_memory"),
        (4, "zero3+hpz zero1+pipe2+tp2+bf16 zero2+ep2+data_first zero1+tp2+ep2+sliced_experts"),
    ],
)
def test_training_continues_bit_for_bit_on_the_same_layout(tmp_path, world, kinds):
    on_ranks(world, each_continues, kinds.split(), tmp_path, environment=EAGER)


def save_each(kinds, root):
    losses = []
    for number, kind in enumerate(kinds):
        setup = Parallel(kind, 0)
        setup.train(range(3))
        shardckpt.save(setup.engine, root / f"{number}")
        losses.append(setup.evaluate())
    return losses


def resume_each(kinds, root):
    losses = []
    for number, kind in enumerate(kinds):
        setup = Parallel(kind, 1)
        assert shardckpt.resume(setup.engine, root / f"{number}") == 3
        shardckpt.save(setup.engine, root / f"{number}-again")
        losses.append(setup.evaluate())
        setup.train([3])
    return losses


def state_in(run):
    tree = shardckpt.read(run)
    return [dict(sorted(entries.items())) for entries in (tree["model"], tree["optimizer"]["state"])]


@pytest.mark.parametrize(
    "old_world, old, new_world, new",
    [
        pytest.param(
            2, "zero2+tp2 zero1+pipe2 zero2+ep2", 3, "zero3+tp3 zero1+pipe3 zero1+ep1", marks=pytest.mark.oldest
        ),
        (
            4,
            "zero3+autotp2+tied zero2+muon zero2+tp2+opaque zero2+autoep4+unmapped zero1+pipe2+ep2 "
            "zero2+autotp2+fused_qkv",
            2,
            "zero2+autotp1+tied zero3+muon+allreduce zero1+tp2+opaque zero3+autoep2 zero1+pipe1+ep1 "
            "zero2+fused_qkv+autotp1",
        ),
    ],
)
def test_another_layout_has_the_same_state_and_computes_the_same(tmp_path, old_world, old, new_world, new):
    """The loss shows that each slice went to the right place, which a round trip alone would not."""
    before = on_ranks(old_world, save_each, old.split(), tmp_path, environment=EAGER)[0]
    after = on_ranks(new_world, resume_each, new.split(), tmp_path, environment=EAGER)[0]
    assert after == pytest.approx(before, abs=1e-5)
    for number, kind in enumerate(old.split()):
        assert_same(state_in(tmp_path / f"{number}-again"), state_in(tmp_path / f"{number}"), kind)


def save_autotp(root):
    setup = Parallel("zero2+autotp2", 0)
    setup.train(range(2))
    shardckpt.save(setup.engine, root / "live")
    setup.engine.save_checkpoint(str(root / "stock"))
    loss = setup.evaluate()
    return setup.engine._consolidated_16bit_state_dict(), loss


def test_autotp_loads_into_a_plain_model_and_exports(tmp_path):
    weights, loss = on_ranks(2, save_autotp, tmp_path)[0]
    shardckpt.load(model := language_model(), tmp_path / "live")
    assert_same(dict(model.state_dict()), dict(weights))
    shardckpt.convert(tmp_path / "live", tmp_path / "hf", to="hf")
    shardckpt.convert(tmp_path / "stock", tmp_path / "from-stock", to="hf", config=tmp_path / "hf/config.json")
    for folder in ("hf", "from-stock"):
        torch.manual_seed(0)
        tokens, _ = batch(of_tokens=True)
        exported = type(model).from_pretrained(tmp_path / folder)
        assert exported(tokens, labels=tokens).loss.item() == pytest.approx(loss, abs=1e-5)


def refusals(root):
    save_each(["zero2+tp2+opaque", "zero2+tp2", "zero2+blocks", "zero1+pipe2+drifted"], root)
    for number, kind, why in (
        (0, "zero2+tp1", "saved as 2 tensor-parallel slices"),
        (1, "zero2+tp2+opaque", "the target has a slice of it, and nothing says which"),
        (2, "zero3+blocks", "loads only into an engine of the same layout"),
    ):
        setup = Parallel(kind, 1)
        before = setup.evaluate()
        with pytest.raises(shardckpt.MismatchError, match=why):
            shardckpt.load(setup.engine, root / f"{number}", strict=False)
        assert setup.evaluate() == before
    shardckpt.load(setup.engine, root / "2", skip=["optimizer"])
    for kind in ("zero0+pipe2", "zero0+ep2", "zero0+tp2+opaque"):
        with pytest.raises(shardckpt.RankError, match="only a part of the model"):
            shardckpt.save(Parallel(kind, 0).engine, root / "never", alone=True)
    with pytest.raises(shardckpt.UsageError, match="Pass the engine"):
        shardckpt.save(Parallel("zero3+tp2", 0).engine.module, root / "never")
    said = []
    logging.getLogger("shardckpt").addFilter(lambda record: said.append(record.getMessage()))
    shardckpt.resume((setup := Parallel("zero1+pipe1+drifted", 1)).engine, root / "3")
    return said, setup.engine.module.tied_modules["ends"].bias.detach().clone()


def test_what_cannot_be_resharded_says_why_and_changes_nothing(tmp_path, caplog):
    said, bias = on_ranks(2, refusals, tmp_path)[0]
    assert not (tmp_path / "never").exists()
    with pytest.raises(shardckpt.UsageError, match="as tensor-parallel slices"):
        shardckpt.convert(tmp_path / "0", tmp_path / "slices.safetensors")
    assert any("tied_modules.ends.bias differed between the stages" in text for text in said)
    saved = shardckpt.read(tmp_path / "3")["model"]
    assert_same(bias, saved["tied_modules.ends.bias"])
    assert not bias.equal(saved["tied_modules.ends.bias.@copy1of2"])
    result = shardckpt.convert(tmp_path / "3", tmp_path / "weights.safetensors")
    assert "model.tied_modules.ends.bias.@copy1of2" in result.left_out and "first one's copy" in caplog.text


def only_what_is_trained(run):
    first, other_base = Parallel("zero3+tp2+frozen", 0), Parallel("zero3+tp2+frozen", 1)
    first.train(range(2))
    shardckpt.save_async(first.engine, run, trainable_only=True).result()
    expected = first.train(range(2, 4))
    with pytest.raises(shardckpt.MismatchError, match="3.column.weight: wrong base model"):
        shardckpt.resume(other_base.engine, run)
    shardckpt.resume((second := Parallel("zero2+tp2+frozen", 0)).engine, run)
    assert second.train(range(2, 4)) == pytest.approx(expected, abs=1e-6)


def test_frozen_slices_can_be_left_out(run):
    on_ranks(2, only_what_is_trained, run)
    assert "3.column.weight" not in shardckpt.read(run)["model"]


def declared_by_hand(root):
    """Marks of the user's own say what DeepSpeed's do not."""
    setup = Parallel("zero2+tp2+opaque", 0)
    row = setup.engine.module[3].row.weight
    shardckpt.sharded(row, shape=(8, 12), offset=(0, 6 * dist.get_rank()))
    setup.train(range(2))
    shardckpt.save(setup.engine, root)
    expected = row.detach().clone()
    setup.train([2])
    shardckpt.resume(setup.engine, root)
    assert_same(row.detach(), expected)
    return expected


def test_a_slice_that_is_declared_by_hand_is_saved_whole_with_its_master(run):
    whole = torch.cat(on_ranks(2, declared_by_hand, run), dim=1)
    tree = shardckpt.read(run)
    assert_same(
        [tree["model"]["3.row.weight"], tree["optimizer"]["state"]["model.3.row.weight"]["master"]], [whole] * 2
    )
