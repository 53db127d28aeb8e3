"""Real training with the Hugging Face Trainer, stopped and resumed."""

import json
import shutil
from functools import partial

import pytest
from support.files import flip, names, shards
from support.language_models import logits, saved_weights
from support.ranks import in_new_process, on_ranks
from support.trees import assert_same

import shardckpt

transformers = pytest.importorskip("transformers")
from support.trainers import Seq2Seq, as_if_on_gpus, build, damage, train, train_sharded, zero  # noqa: E402


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stock"), kind=transformers.Trainer)


@pytest.mark.oldest
@pytest.mark.parametrize(
    "stop, options",
    [
        (4, {}),
        (6, {}),  # the end of an epoch
        (4, {"kind": Seq2Seq}),
        (4, {"own": {"async_save": True}}),
        (4, {"own": {"async_save": True, "save_options": {"overlap": True, "compress": True}}}),
    ],
)
def test_a_resumed_run_ends_on_the_weights_of_the_unbroken_stock_run(run, unbroken, stop, options):
    train(run, stop=stop, **options)
    assert_same(train(run, True, **options), unbroken)
    assert names(run) == [f"checkpoint-{step}" for step in (2, 4, 6, 8)]
    assert json.loads((run / "checkpoint-8/trainer_state.json").read_text())["global_step"] == 8


@pytest.mark.oldest
def test_resume_passes_over_half_written_and_damaged_folders(run, unbroken, caplog):
    train(run)
    (run / "checkpoint-10").mkdir()
    (run / "checkpoint-8/step-00000008/manifest").rename(run / "checkpoint-8/step-00000008/incomplete")
    flip(shards(run / "checkpoint-6/step-00000006")[0])
    (run / "checkpoint-4/trainer_state.json").write_text("{")
    with pytest.raises(shardckpt.DamagedError, match="checkpoint-6"):
        train(run, str(run / "checkpoint-6"))
    assert_same(train(run, True), unbroken)
    assert f"Using {run / 'checkpoint-4'}" in caplog.text
    shutil.rmtree(run / "checkpoint-8")
    assert_same(train(run, str(run / "checkpoint-6")), unbroken)


@pytest.mark.oldest
def test_a_run_can_switch_from_the_stock_trainer(run, unbroken):
    train(run, kind=transformers.Trainer)
    (run / "checkpoint-8/optimizer.pt").unlink()
    flip(run / "checkpoint-6/optimizer.pt", (run / "checkpoint-6/optimizer.pt").stat().st_size // 2)
    with pytest.raises(shardckpt.DamagedError, match="no optimizer state"):
        train(run, str(run / "checkpoint-8"))
    assert_same(train(run, True, save_total_limit=2), unbroken)
    assert names(run) == ["checkpoint-6", "checkpoint-8"]


@pytest.mark.oldest
@pytest.mark.parametrize("async_save", [False, True])
def test_the_best_model_survives_rotation_and_is_loaded_at_the_end(tmp_path, async_save):
    # The highest loss as "best", so that the best is not the last.
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 2}
    options.update(metric_for_best_model="loss", greater_is_better=True)
    stock = train(tmp_path / "stock", kind=transformers.Trainer, **options)
    assert_same(train(tmp_path / "ours", own={"async_save": async_save}, **options), stock)
    assert names(tmp_path / "ours") == names(tmp_path / "stock") == ["checkpoint-2", "checkpoint-8"]


@pytest.mark.parametrize("save_options", [{}, {"trainable_only": True}])
def test_peft_resumes_and_shares_its_base(tmp_path, run, save_options):
    options = {"lora": True, "own": {"save_options": save_options}}
    train(run, stop=4, **options)
    assert_same(train(run, True, **options), train(tmp_path / "stock", kind=transformers.Trainer, lora=True))
    links = [file.stat().st_nlink for file in run.glob("checkpoint-8/*/*.safetensors")]
    assert max(links) == (1 if save_options else 4)


@pytest.mark.oldest
def test_save_model_and_convert_give_ordinary_model_folders(run, tmp_path):
    trainer = build(run, save_only_model=True)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    shardckpt.convert(run / "checkpoint-8", tmp_path / "converted", to="hf")
    assert set(shardckpt.read(run / "checkpoint-8")) == {"model", "trainer_state"}
    for folder in ("saved", "converted"):
        assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)), logits(trainer.model))


def test_a_failed_background_save_ends_training_with_its_error(run):
    def fail(*_):
        raise RuntimeError("the save broke")

    with pytest.raises(RuntimeError, match="the save broke"):
        train(run, own={"async_save": True, "save_options": {"progress": fail}})


def test_a_trainer_without_the_private_methods_is_refused(run, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_scaler")
    with pytest.raises(shardckpt.UnsupportedError, match="_save_scaler.*Install transformers"):
        build(run)


def test_options_that_the_trainer_decides_are_refused(run):
    with pytest.raises(shardckpt.UsageError, match="not keep"):
        build(run, own={"save_options": {"keep": 3}})


DISTRIBUTED = {
    "ddp": (train, {}),
    "fsdp1": (partial(train_sharded, version=1), {}),
    "fsdp2": (train_sharded, {}),
    "zero2": (train, {**zero(2), "gradient_accumulation_steps": 2, "own": {"async_save": True}}),
    "zero3": (train, {**zero(3), "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}),
    "zero3 lora": (train, {**zero(3), "lora": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ddp", "fsdp1", "fsdp2", pytest.param("zero2", marks=pytest.mark.oldest), "zero3", "zero3 lora"]
)
def test_many_ranks_resume_exactly_and_at_another_world_size(tmp_path, run, name):
    function, options = DISTRIBUTED[name]
    unbroken = on_ranks(2, function, run, None, options)[0]
    exported = saved_weights(run / "checkpoint-8")
    trained = {key.replace(".default", ""): value for key, value in unbroken[0].items()}
    assert_same(exported, {key: trained[key] for key in exported})
    assert len(exported) == len(trained)
    assert_same(on_ranks(2, function, tmp_path / "same", str(run / "checkpoint-4"), options)[0], unbroken)
    if name in (
        "fsdp1",
        "fsdp2",
        "zero3",
    ):  # the load meets the damage once the model is split, and training starts over
        damage(tmp_path / "same/checkpoint-8", "optimizer")
        assert_same(on_ranks(2, function, tmp_path / "same", True, options)[0], unbroken)
    if name == "ddp":  # each rank has its own dropout
        back = shardckpt.convert(run, tmp_path / "back/checkpoint-4", to="trainer", step=4).path
        assert_same(on_ranks(2, train, back.parent, True, {"kind": transformers.Trainer})[0], unbroken)
    # With a learning rate of zero to come, the last checkpoint shows what three ranks had loaded.
    stopped = {**options, "stop": 9, "load_best_model_at_end": False}
    on_ranks(3, function, tmp_path / "three", str(run / "checkpoint-8"), {**stopped, "max_steps": 9, "save_steps": 1})
    before, after = (shardckpt.read(folder) for folder in (run / "checkpoint-8", tmp_path / "three/checkpoint-9"))
    assert_same(after["model"], before["model"])
    assert {int(fields["step"]) for fields in after["optimizer"]["state"].values()} == {9}


@pytest.mark.slow
def test_a_stock_deepspeed_run_can_switch_too(run):
    stock = on_ranks(2, train, run, None, {**zero(2), "kind": transformers.Trainer})[0]
    for step in (6, 8):
        shutil.rmtree(run / f"checkpoint-{step}")
    assert_same(on_ranks(2, train, run, True, zero(2))[0], stock)
    assert in_new_process(train, run, True)[1][:8] == stock[1]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_stock_zero3_checkpoint_resumes_on_another_number_of_ranks(run, tmp_path, lora):
    options = {**zero(3), "lora": lora}
    on_ranks(2, train, run, None, {**options, "kind": transformers.Trainer, "save_steps": 8})
    # With a learning rate of zero to come, the last checkpoint shows what one rank had loaded.
    on_ranks(1, train, run, True, {**options, "max_steps": 9})
    assert names(run) == ["checkpoint-8", "checkpoint-9"]
    shardckpt.convert(run / "checkpoint-8", tmp_path / "before")
    before, after = shardckpt.read(tmp_path / "before"), shardckpt.read(run)
    assert_same({name: after["model"][name] for name in before["model"]}, dict(before["model"]))
    assert {int(fields["step"]) for fields in after["optimizer"]["state"].values()} == {9}


def train_split_by_transformers(folder):
    as_if_on_gpus(plain_device=True)
    split = transformers.distributed.DistributedConfig(tp_size=2)
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "base", distributed_config=split)
    train(folder / "out", model=model, max_steps=2, save_only_model=True, max_grad_norm=0)


@pytest.mark.slow
def test_the_small_files_of_a_tensor_parallel_model_need_no_other_rank(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes)).save_pretrained(
        tmp_path / "base"
    )
    on_ranks(2, train_split_by_transformers, tmp_path)
    assert {"config.json", "training_args.bin"} < set(names(tmp_path / "out/checkpoint-2"))


def test_a_rerun_replaces_stock_files_and_rotation_spares_pins(run):
    train(run, kind=transformers.Trainer)
    train(run, stop=2)
    shardckpt.pin(run / "checkpoint-2")
    train(run, str(run / "checkpoint-2"), save_total_limit=1)
    assert names(run) == ["checkpoint-2", "checkpoint-8"]
    assert len(list(run.glob("*/exported"))) == 2 and not list(run.glob("*/optimizer.pt"))
