"""ZenFlow, which keeps matrices transposed and can step the masters in another process."""

import logging
import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from support.parallel_engines import Parallel, convert_stock
from support.ranks import on_ranks

import shardckpt
from shardckpt.shards.writing.snapshot import Snapshot

deepspeed = pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fused")]
# In DeepSpeed 0.20, stage 2 fails with a warm-up or with an update at every batch.
OVERLAP = {"overlap_step": True, "update_interval": 2, "select_interval": 100}


def zenflow(stage, seed, **settings):
    flow = {"topk_ratio": 0.3, "select_strategy": "step", "select_interval": 2, "update_interval": 1}
    adam = {"type": "AdamW", "params": {"lr": 0.01}}
    return Parallel(f"zero{stage}+offload+bf16+squares", seed, zero={"zenflow": flow | settings}, optimizer=adam)


def plain(seed):
    return Parallel("zero2+bf16+squares", seed)


def warnings():
    said = []
    logging.getLogger("shardckpt").addFilter(lambda record: said.append(record.getMessage()))
    return said


def masters_of(engine):
    wrapper = engine.optimizer
    return getattr(wrapper, "fp32_partitioned_groups_flat", None) or wrapper.single_partition_of_fp32_groups


def beside_load_checkpoint(root, stage, settings):
    first = zenflow(stage, 0, **settings)
    first.train(range(4))
    shardckpt.save(first.engine, root / "ours")
    first.engine.save_checkpoint(str(root / "theirs"))
    shardckpt.resume((ours := zenflow(stage, 1, **settings)).engine, root / "ours")
    (theirs := zenflow(stage, 2, **settings)).engine.load_checkpoint(str(root / "theirs"))
    assert all(map(torch.equal, masters_of(ours.engine), masters_of(theirs.engine)))
    losses = ours.train(range(4, 9))
    assert losses[:1] == first.train([4])
    # At stage 3, load_checkpoint loses the last updates of the important columns. With overlap_step, no two runs agree.
    if stage == 2 and settings != OVERLAP:
        assert losses == theirs.train(range(4, 9))


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        (2, {}),
        (3, {}),
        (2, {"update_interval": 2, "select_interval": 4, "full_warm_up_rounds": 3}),
        (2, OVERLAP),
        (3, OVERLAP),
    ],
    ids=str,
)
def test_it_resumes_at_least_as_well_as_from_load_checkpoint(tmp_path, stage, settings):
    on_ranks(1, beside_load_checkpoint, tmp_path, stage, settings)


def flatten_by_columns():
    """As stages 1 and 2 do in DeepSpeed 0.17 and 0.18."""
    wrapper = deepspeed.runtime.zenflow.zenflow_stage_1_and_2.ZenFlowZeroOptimizer
    by_rows = wrapper._update_model_bit16_weights

    def by_columns(self, group):
        by_rows(self, group)
        for parameter in self.bit16_groups[group]:
            if parameter.is_contiguous():
                parameter.data = parameter.data.view(parameter.shape[::-1]).t()

    wrapper._update_model_bit16_weights = by_columns


def assert_masters_are_the_weights(run):
    saved = shardckpt.read(run)
    for name, fields in saved["optimizer"]["state"].items():
        weight = saved["model"][name.removeprefix("model.")]
        torch.testing.assert_close(fields["master"], weight.float(), atol=0.08, rtol=0)  # a few steps apart at most


def across_layouts(root, stage, by_columns):
    if by_columns:
        flatten_by_columns()
    # In the warm-up, since on two ranks DeepSpeed's stage 3 fails once it chooses columns.
    (first := zenflow(stage, 0, full_warm_up_rounds=100)).train(range(3))
    shardckpt.save(first.engine, root / "ours")
    for run in (convert_stock(first.engine, root), root / "ours"):
        assert_masters_are_the_weights(run)
        shardckpt.resume((second := plain(1)).engine, run)
        assert second.evaluate() == first.evaluate()
    ours, converted = (shardckpt.read(root / run)["optimizer"]["state"] for run in ("ours", "converted"))
    torch.testing.assert_close(ours, converted, atol=0, rtol=0)
    second.train(range(3, 5))
    shardckpt.save(second.engine, root / "plain")
    shardckpt.resume(first.engine, root / "plain")
    assert first.evaluate() == second.evaluate()
    first.train([5])
    shardckpt.save(first.engine, root / "again")
    assert_masters_are_the_weights(root / "again")


@pytest.mark.parametrize(("stage", "by_columns"), [(2, False), (2, True), (3, False)])
def test_matrices_have_the_models_orientation_in_every_checkpoint(tmp_path, stage, by_columns):
    on_ranks(2, across_layouts, tmp_path, stage, by_columns)


def with_the_config_as_a_path(root):
    def warns(name, run, config):
        said = warnings()
        run.train(range(2))
        run.engine.config = config or run.engine.config  # as DeepSpeed 0.18.4 keeps it
        convert_stock(run.engine, root / name)
        return any("transposed" in message for message in said)

    assert warns("hidden", zenflow(3, 0), "config.json")
    assert not warns("shown", zenflow(3, 0), None)
    assert not warns("shown by the weights", zenflow(2, 0), "config.json")
    assert not warns("another optimizer", Parallel("zero3+offload+bf16+squares", 0), "config.json")


def test_convert_warns_where_the_files_cannot_show_it(tmp_path):
    on_ranks(1, with_the_config_as_a_path, tmp_path)


def lacks_moments_without_the_config(root, stage, settings):
    (run := zenflow(stage, 0, **settings)).train(range(6))
    run.engine.config = "config.json"
    return shardckpt.read(convert_stock(run.engine, root))["engine"].get("without_moments", False)


@pytest.mark.parametrize(("stage", "settings"), [(2, OVERLAP), (3, OVERLAP), (2, {})], ids=str)
def test_missing_moments_are_noted_without_the_config(tmp_path, stage, settings):
    assert on_ranks(1, lacks_moments_without_the_config, tmp_path, stage, settings) == [settings == OVERLAP]


@contextmanager
def late_update(run):
    """The other process starts on the update only a while after the block has begun."""
    worker, updates = run.engine.optimizer.process, run.engine.global_steps
    os.kill(worker.pid, signal.SIGSTOP)
    (waking := threading.Timer(1, os.kill, (worker.pid, signal.SIGCONT))).start()
    while run.engine.global_steps == updates:
        run.train([updates])
    yield
    waking.join()
    time.sleep(0.3)


def with_late_updates(root, stage, warm_up):
    run, said = zenflow(stage, 0, **OVERLAP | {"full_warm_up_rounds": warm_up}), warnings()
    run.train(range(6))
    shardckpt.save(run.engine, root / "before")
    assert any("They are not saved" in text for text in said)
    before, worker = [master.detach().clone() for master in masters_of(run.engine)], run.engine.optimizer.process
    with late_update(run):
        shardckpt.save(run.engine, root / "meanwhile")
    shardckpt.save(run.engine, root / "after")
    assert not shardckpt.diff(root / "meanwhile", root / "after")
    assert not any(map(torch.equal, masters_of(run.engine), before))
    with late_update(run):
        shardckpt.load(run.engine, root / "before")
    assert all(map(torch.equal, masters_of(run.engine), before))
    worker.kill()
    worker.join()
    with pytest.raises(shardckpt.UsageError, match="optimizer process has died"):
        shardckpt.save(run.engine, root / "never")


@pytest.mark.parametrize(("stage", "warm_up"), [(2, 0), (3, 2)])
def test_a_save_and_a_load_wait_for_the_other_process(tmp_path, stage, warm_up):
    on_ranks(1, with_late_updates, tmp_path, stage, warm_up)
    assert not (tmp_path / "never").exists()


def to_and_from_overlap(root, stage):
    (first := plain(0)).train(range(2))
    shardckpt.save(first.engine, root / "plain")
    second, said = zenflow(stage, 1, **OVERLAP), warnings()
    second.train(range(4))
    shardckpt.resume(second.engine, root / "plain")
    assert sum("moments are not restored" in text for text in said) == 1
    second.train([4, 5])  # which takes the weights from the other process's copy
    shardckpt.save(second.engine, root / "ours")
    assert_masters_are_the_weights(root / "ours")
    assert all(set(fields) == {"master"} for fields in shardckpt.read(root / "ours")["optimizer"]["state"].values())
    for run in (root / "ours", convert_stock(second.engine, root)):
        said.clear()
        shardckpt.resume(first.engine, run)
        assert any("moments are not restored" in text for text in said) and not first.engine.basic_optimizer.state
        assert first.evaluate() == pytest.approx(second.evaluate(), rel=0.05)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_load_lasts_and_says_that_the_moments_are_lost(tmp_path, stage):
    on_ranks(1, to_and_from_overlap, tmp_path, stage)


def in_the_background(root):
    (run := zenflow(2, 0)).train(range(3))
    shardckpt.save(run.engine, root / "at_once")
    begin = Snapshot.begin
    Snapshot.begin = lambda *arguments: time.sleep(0.3) or begin(*arguments)
    saving = shardckpt.save_async(run.engine, root / "background", overlap=True)
    run.train(range(3, 5))
    saving.result()
    assert not shardckpt.diff(root / "at_once", root / "background")


def test_a_background_save_does_not_overlap_the_updates_of_the_backward_pass(tmp_path):
    on_ranks(1, in_the_background, tmp_path)


def accumulating(run):
    engine, said, warned = zenflow(2, 0, update_interval=2, select_interval=100, full_warm_up_rounds=3), warnings(), []
    for step in range(6):
        engine.train([step])
        shardckpt.save(engine.engine, run)
        warned.append(any("middle of gradient accumulation" in text for text in said))
        said.clear()
    shardckpt.save(zenflow(2, 0, update_interval="auto").engine, run)  # whose accumulation has no set length
    assert not said
    return warned


def test_the_warning_of_accumulation_follows_its_schedule(run):
    assert on_ranks(1, accumulating, run) == [[False, False, False, True, False, True]]
