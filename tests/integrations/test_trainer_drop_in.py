"""What a user of the stock Trainer, or of a framework built on it, relies on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import mounts
from support.files import names
from support.language_models import tiny_gpt2
from support.trees import assert_same

import shardckpt
from shardckpt.shards.reading.reader import ShardReader

transformers = pytest.importorskip("transformers")
from support.trainers import Trainer, TrainerMixin, build, damage, train, weights  # noqa: E402

pytestmark = pytest.mark.oldest
BEST_IS_FIRST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
LARGE = {"optimizer.pt", "scheduler.pt", "rng_state.pth"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stock"), kind=transformers.Trainer)


class Counting(transformers.Trainer):
    """A framework's subclass, with state of its own behind each hook."""

    seen = ()

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "with_model").write_text(str(self.state.global_step))

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir, "with_optimizer").write_text(str(self.state.global_step))

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "last").write_text(
            str(self.state.global_step)
        )

    def _load_from_checkpoint(self, resume_from_checkpoint):
        super()._load_from_checkpoint(resume_from_checkpoint)
        self.seen = [Path(resume_from_checkpoint, "with_model").read_text(), weights(self)]

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            self.seen = [*self.seen, *(Path(checkpoint, name).read_text() for name in ("with_optimizer", "last"))]


class OurCounting(TrainerMixin, Counting):
    pass


@pytest.mark.parametrize("async_save, damaged", [(False, None), (True, "model"), (False, "optimizer")])
def test_a_subclass_gets_back_the_state_of_the_step_that_is_resumed(run, tmp_path, unbroken, async_save, damaged):
    stock = build(tmp_path / "stock", Counting)
    stock.train()
    stock = build(tmp_path / "stock", Counting)
    stock.train(str(tmp_path / "stock/checkpoint-4"))
    train(run, kind=OurCounting, stop=6 if damaged else 4, own={"async_save": async_save})
    if damaged:
        damage(run / "checkpoint-6", damaged)
    (ours := build(run, OurCounting)).train(True)
    assert_same(ours.seen, stock.seen)
    assert_same(weights(ours), unbroken[0])


def test_a_subclass_resumes_a_folder_without_its_files(run, unbroken, caplog):
    """As 1.0.0 wrote them."""
    train(run, stop=4)
    for file in (run / "checkpoint-4").iterdir():
        if file.is_file() and file.name != "trainer_state.json":
            file.unlink()
    (run / "checkpoint-4/step-00000004/amendment").write_bytes(b"")  # nor did it record their digests
    assert_same(train(run, True, kind=OurCounting), unbroken)
    assert "finds no state of its own" in caplog.text


def test_a_subclass_that_replaces_the_hooks(run, unbroken, caplog):
    class OwnWeights(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir)

        def _load_from_checkpoint(self, resume_from_checkpoint):
            self.model.load_state_dict(type(self.model).from_pretrained(resume_from_checkpoint).state_dict())

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    class OwnCheckpoints(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            transformers.Trainer._save_checkpoint(self, model, trial)

    train(run, kind=OwnWeights, stop=4)
    assert_same(train(run, True, kind=OwnWeights, stop=6)[1], unbroken[1][:6])
    assert_same(train(run, True, kind=type("Ours", (TrainerMixin, OwnCheckpoints), {})), unbroken)
    assert "does not call super()" in caplog.text and (run / "checkpoint-8/optimizer.pt").exists()


@pytest.mark.parametrize("lora", [False, {"modules_to_save": ["ln_f"]}])
def test_a_checkpoint_has_the_small_files_of_the_stock_one(tmp_path, lora):
    for kind, folder in ((transformers.Trainer, "stock"), (Trainer, "ours")):
        train(tmp_path / folder, kind=kind, stop=2, lora=lora, own={"processing_class": transformers.ByT5Tokenizer()})
    stock, ours = (tmp_path / folder / "checkpoint-2" for folder in ("stock", "ours"))
    assert set(names(ours)) == set(names(stock)) - LARGE | {
        "step-00000002",
        "exported",
        "rng_state.pth",
        "rng_state_0.pth",
    }
    for file in stock.glob("*.json"):
        assert json.loads(file.read_bytes()) == json.loads((ours / file.name).read_bytes()), file.name


def test_arguments_that_cannot_be_pickled_cost_one_warning(run, caplog):
    trainer = build(run, own={"async_save": True})
    trainer.args.hook = lambda: None
    trainer.train()
    assert caplog.text.count("is saved without its") == 1 and len(shardckpt.checkpoints(run)) == 4


def test_a_resume_reads_the_checkpoint_once(run, monkeypatch):
    train(run, stop=2)
    state, read, stock_read = shardckpt.read(run), [], ShardReader.read

    def counted(self, wanted, *arguments):
        read.extend(span.stop - span.start for spans in wanted.values() for span in spans)
        return stock_read(self, wanted, *arguments)

    monkeypatch.setattr(ShardReader, "read", counted)
    train(run, True, stop=3)
    needed = 3 * sum(fields["exp_avg"].nbytes for fields in state["optimizer"]["state"].values())
    assert needed <= sum(read) < 1.1 * needed


def test_damage_does_not_spoil_the_base_of_a_stock_adapter(run):
    stock = train(run, kind=transformers.Trainer, lora=True)
    for step in (6, 8):
        shutil.rmtree(run / f"checkpoint-{step}")
    train(run, True, lora=True, stop=6)
    damage(run / "checkpoint-6", "model")
    assert_same(train(run, True, lora=True), stock)


@pytest.mark.parametrize("saved_only_model", [False, True])
def test_what_is_loaded_depends_on_the_checkpoint_alone(tmp_path, saved_only_model):
    ends = []
    for kind, folder in ((transformers.Trainer, tmp_path / "stock"), (Trainer, tmp_path / "ours")):
        train(folder, kind=kind, stop=4, save_only_model=saved_only_model)
        ends.append(train(folder, True, kind=kind, save_only_model=not saved_only_model))
    assert_same(*ends)


def test_with_a_limit_of_one_the_best_and_the_pinned_are_left(run):
    train(run, stop=4, **BEST_IS_FIRST)
    shardckpt.pin(run)
    trainer = build(run, save_total_limit=1, load_best_model_at_end=True, own={"async_save": True}, **BEST_IS_FIRST)
    trainer.train(True)
    assert names(run) == ["checkpoint-2", "checkpoint-4"] and trainer.args.save_total_limit == 1


class PinnedMeanwhile(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        if self.state.global_step == 2:
            shardckpt.pin(self.args.output_dir, step=2)
        super()._save_optimizer_and_scheduler(output_dir)


@pytest.mark.parametrize("kind", [Trainer, PinnedMeanwhile])
def test_a_pinned_stock_checkpoint_resumes_after_its_step_was_saved_again_and_rotated(run, unbroken, kind):
    train(run, kind=transformers.Trainer, stop=2)
    if kind is Trainer:
        shardckpt.pin(run)
    train(run, kind=kind, save_total_limit=1)
    assert [(each.step, each.status) for each in shardckpt.checkpoints(run)] == [(2, "stock"), (8, "committed")]
    assert_same(train(run / "again", str(run / "checkpoint-2"), kind=transformers.Trainer), unbroken)


def test_the_last_stays_beside_a_damaged_best(run):
    train(run, stop=4, **BEST_IS_FIRST)
    damage(run / "checkpoint-2", "model")
    train(run, True, save_total_limit=1, **BEST_IS_FIRST)
    assert names(run) == ["checkpoint-2", "checkpoint-8"]


def test_commands_know_the_best_and_the_metrics(run, tmp_path, caplog):
    train(run, **BEST_IS_FIRST)
    assert shardckpt.convert(run, tmp_path / "best.pt", step="max:eval_loss").step == 2
    shardckpt.convert(run, tmp_path / "back", to="trainer")
    assert "The best model is that of step 2" in caplog.text
    shardckpt.prune(run, keep=2)
    assert names(run) == ["checkpoint-2", "checkpoint-8"]


def test_a_job_that_began_afresh_is_resumed_and_not_the_one_before(run, unbroken):
    train(run, save_total_limit=2, learning_rate=0.5)
    train(run, save_total_limit=2, stop=4)
    assert names(run) == ["checkpoint-2", "checkpoint-4", "checkpoint-8"]
    assert_same(train(run, True, save_total_limit=2), unbroken)
    assert names(run) == ["checkpoint-6", "checkpoint-8"] and not list(run.glob("*/outlived*"))


def test_a_subclass_may_choose_the_checkpoint_itself(run, unbroken):
    class Choosing(transformers.Trainer):
        def train(self, resume_from_checkpoint=None):
            return super().train(str(run / "checkpoint-4"))

        def _inner_training_loop(self, batch_size=None, args=None, resume_from_checkpoint=None, trial=None, **more):
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, trial, **more)

    train(run)
    for resume in (None, True):
        assert_same(train(run, resume, kind=type("Ours", (TrainerMixin, Choosing), {})), unbroken)


@pytest.mark.parametrize("writes_its_own", [False, True])
def test_a_subclass_that_loads_the_best_model_in_its_own_way(run, tmp_path, writes_its_own):
    class Reading(transformers.Trainer):
        def _load_best_model(self):
            self.model.load_state_dict(torch.load(f"{self.state.best_model_checkpoint}/weights.pt"), strict=False)

    class Writing(Reading):
        def _save(self, output_dir=None, state_dict=None):
            Path(output_dir).mkdir(exist_ok=True, parents=True)
            torch.save(self.model.state_dict() if state_dict is None else state_dict, f"{output_dir}/weights.pt")

    options = {**BEST_IS_FIRST, "load_best_model_at_end": True}
    kind = type("Ours", (TrainerMixin, Writing if writes_its_own else Reading), {})
    assert_same(train(run, kind=kind, **options), train(tmp_path / "stock", kind=Writing, **options))


def test_a_plain_module_has_its_small_files_too(run, caplog):
    class Plain(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids).square().mean()}

    train(run, model=Plain(50, 2), stop=2)
    assert names(run / "checkpoint-2") == [
        "exported",
        "model.safetensors",
        "rng_state.pth",
        "rng_state_0.pth",
        "step-00000002",
        "trainer_state.json",
        "training_args.bin",
    ]


def test_a_subclass_whose_hooks_would_lie_behind_our_trainer_is_refused():
    with pytest.raises(shardckpt.UsageError, match="The _save of Counting would never run"):
        type("Wrong", (Trainer, Counting), {})


def large_model():
    """Its checkpoints take 4.6 MiB."""
    model = tiny_gpt2()
    model.resize_token_embeddings(24_000, mean_resizing=False)
    return model


@pytest.fixture
def disk(tmp_path):
    with mounts.tmpfs(tmp_path / "small", 16) as folder:
        yield folder


@pytest.mark.parametrize("async_save", [False, True])
def test_a_full_disk_makes_room_within_the_limit(disk, async_save):
    class FillingUp(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 10:  # not even the small files fit
                shardckpt.wait()
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))

    trainer = build(disk / "out", model=large_model(), max_steps=10, save_total_limit=3, own={"async_save": async_save})
    trainer.add_callback(FillingUp())
    trainer.train()
    assert names(disk / "out") == ["checkpoint-10", "checkpoint-6", "checkpoint-8"] and shardckpt.verify(disk / "out")
    assert {"config.json", "generation_config.json"} <= set(names(disk / "out/checkpoint-10"))


@pytest.mark.parametrize("async_save", [False, True])
def test_the_fallback_takes_what_does_not_fit_and_is_resumed_from(disk, tmp_path, async_save):
    own = {"async_save": async_save, "save_options": {"fallback": tmp_path / "spare"}}
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "max_steps": 10}
    for resume, stop in ((None, 8), (True, None)):
        stock = train(tmp_path / "stock", resume, kind=transformers.Trainer, model=large_model(), stop=stop, **best)
    train(disk / "out", kind=OurCounting, model=large_model(), stop=8, own=own, **best)
    assert names(tmp_path / "spare") == ["checkpoint-8"] and (tmp_path / "spare/checkpoint-8/config.json").exists()
    (trainer := build(disk / "out", OurCounting, model=large_model(), own=own, **best)).train(True)
    assert_same(weights(trainer), stock[0])
    assert trainer.seen[-1] == "8" and trainer.state.best_model_checkpoint == str(tmp_path / "spare/checkpoint-10")
    assert [each.step for each in shardckpt.checkpoints(disk / "out", fallback=tmp_path / "spare")][-5:] == [
        2,
        4,
        6,
        8,
        10,
    ]


@pytest.mark.parametrize("lora", [False, True])
def test_the_stock_trainer_resumes_exactly_from_a_converted_checkpoint(run, tmp_path, lora):
    options = {"lora": lora, "own": {"processing_class": transformers.ByT5Tokenizer()}}
    unbroken = train(run, **options)
    result = shardckpt.convert(run, tmp_path / "back/checkpoint-4", to="trainer", step=4)
    assert_same(train(tmp_path / "back", True, kind=transformers.Trainer, **options), unbroken)
    assert names(result.path) == names(tmp_path / "back/checkpoint-6")
    assert "tokenizer_config.json" in shardckpt.convert(run, tmp_path / "model.pt").left_out and not result.left_out
    with pytest.raises(shardckpt.UsageError, match="that shardckpt's Trainer wrote"):
        shardckpt.convert(run, tmp_path / "no", to="trainer", only=["model"])
