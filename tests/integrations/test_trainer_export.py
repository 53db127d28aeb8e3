"""The weights that each checkpoint-N has for from_pretrained. The stock Trainer's files are the right answer."""

import os
import shutil
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import mounts
from support.files import flip, names
from support.language_models import logits, saved_weights, tiny_gpt2, tiny_mixtral, with_lora
from support.ranks import on_ranks
from support.trees import assert_same

import shardckpt

transformers = pytest.importorskip("transformers")
import huggingface_hub  # noqa: E402
import peft  # noqa: E402
from support.trainers import TrainerMixin, build, train, train_sharded, zero  # noqa: E402


def ours(kind):
    return type("Ours", (TrainerMixin, kind), {})


def all_weights(folder):
    files = (file for file in sorted(folder.rglob("*.safetensors")) if not file.parent.name.startswith("step-"))
    return {str(file.relative_to(folder)): dict(sorted(load_file(file).items())) for file in files}


def two_adapters():
    (model := with_lora(tiny_gpt2())).add_adapter("second", model.peft_config["default"])
    return model


def with_own_adapter():
    (model := tiny_gpt2()).add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return model


class Plain(torch.nn.Embedding):
    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids).square().mean()}


MODELS = {
    "tied": tiny_gpt2,
    "experts": tiny_mixtral,
    "plain": lambda: Plain.from_pretrained(torch.arange(100.0).view(50, 2), freeze=False),
    "lora": lambda: with_lora(tiny_gpt2(), modules_to_save=["ln_f"]),
    "dora": lambda: with_lora(tiny_gpt2(), use_dora=True),
    "two adapters": two_adapters,
    "add_adapter": with_own_adapter,
    "prompt": lambda: peft.get_peft_model(tiny_gpt2(), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", MODELS)
def test_the_files_are_the_stock_trainers(tmp_path, run, name, caplog):
    train(tmp_path / "stock", kind=transformers.Trainer, model=MODELS[name](), stop=4)
    train(run, model=MODELS[name](), stop=4, own={"async_save": len(name) % 2})
    for step in ("checkpoint-2", "checkpoint-4"):
        assert_same(all_weights(run / step), all_weights(tmp_path / "stock" / step))
    assert all_weights(run / step) and shardckpt.verify(run).ok and "is saved" not in caplog.text


def test_they_are_there_for_on_save_unless_turned_off(run):
    class Opening(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            seen.append(logits(type(model).from_pretrained(run / "checkpoint-2")).equal(logits(model)))

    seen, trainer = [], build(run, stop=2)
    trainer.add_callback(Opening())
    trainer.train()
    train(run, True, stop=4, own={"export": False})
    assert seen == [True] and not saved_weights(run / "checkpoint-4")


def test_a_trainable_only_save_exports_no_part_of_a_model(run):
    (model := tiny_gpt2()).transformer.h.requires_grad_(False)
    train(run, model=model, stop=2, own={"save_options": {"trainable_only": True}})
    assert not saved_weights(run / "checkpoint-2")


@pytest.mark.parametrize("harm", [flip, os.remove])
def test_B3_damage_to_an_export_is_reported_and_costs_no_resume(tmp_path, run, harm):
    unbroken = train(tmp_path / "unbroken")
    train(run, stop=6)
    harm(run / "checkpoint-6/model.safetensors")
    assert "model.safetensors" in shardckpt.verify(run).findings[0].problem
    assert_same(train(run, str(run / "checkpoint-6")), unbroken)


def test_T6_an_export_alone_is_no_checkpoint(run, caplog):
    train(run, stop=4)
    shutil.rmtree(run / "checkpoint-4/step-00000004")
    assert {each.step: each.status for each in shardckpt.checkpoints(run)} == {2: "committed", 4: "damaged"}


def test_a_copy_opens_too(tmp_path, run):
    train(run, stop=2)
    copied = shardckpt.copy(run, tmp_path / "copy").path.parent
    assert_same(saved_weights(copied), saved_weights(run / "checkpoint-2"))
    assert shardckpt.verify(tmp_path / "copy").ok


@pytest.mark.system
@pytest.mark.parametrize("megabytes, steps", [(5, 2), (10, 8)])
def test_where_room_is_short_the_checkpoint_comes_first(tmp_path, megabytes, steps):
    (model := tiny_gpt2()).resize_token_embeddings(24_000, mean_resizing=False)  # 4.6 MiB, and 1.5 for the export
    with mounts.tmpfs(tmp_path / "small", megabytes) as disk:
        train(disk, model=model, max_steps=steps, save_total_limit=1)
        assert names(disk) == [f"checkpoint-{steps}"] and shardckpt.verify(disk).ok
        assert bool(saved_weights(disk / f"checkpoint-{steps}")) == (steps > 2)
        assert not list(disk.glob("*/.*"))


class WithAHead(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            weights = self.model.state_dict() if state_dict is None else state_dict
            save_file({k: v.clone() for k, v in weights.items() if "ln_f" in k}, f"{output_dir}/head.safetensors")


class Filtering(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        weights = self.model.state_dict() if state_dict is None else state_dict
        super()._save(output_dir, {name: value for name, value in weights.items() if "attn" in name})


class Renaming(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        os.rename(f"{output_dir}/model.safetensors", f"{output_dir}/policy.safetensors")


@pytest.mark.parametrize("kind", [WithAHead, Filtering, Renaming])
def test_what_a_subclass_makes_of_the_weights_is_there_and_right(tmp_path, run, kind):
    train(tmp_path / "stock", kind=kind, stop=2)
    train(run, kind=ours(kind), stop=2, own={"async_save": True})
    assert_same(all_weights(run / "checkpoint-2"), all_weights(tmp_path / "stock/checkpoint-2"))
    assert shardckpt.verify(run).ok


class OurHead(TrainerMixin, WithAHead):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("function, options", [(train, zero(3)), (train_sharded, {})])
def test_also_where_the_weights_are_split(run, function, options):
    trained = on_ranks(2, function, run, None, {**options, "kind": OurHead, "stop": 2})[0][0]
    found = all_weights(run / "checkpoint-2")
    assert_same(found["model.safetensors"], dict(sorted(trained.items())))
    assert_same(found["head.safetensors"], {name: trained[name] for name in sorted(trained) if "ln_f" in name})


class Hub:
    """One repository, as a folder. Each upload is done at once."""

    def __init__(self, root, monkeypatch):
        self.root, self.messages = root, []
        created = SimpleNamespace(repo_id="user/model")
        calls = {"create_repo": lambda *_, **__: created, "upload_folder": self.upload, "delete_folder": self.delete}
        for name, call in {**calls, "list_repo_tree": self.list}.items():
            monkeypatch.setattr(huggingface_hub.HfApi, name, staticmethod(call))
            monkeypatch.setattr(transformers.trainer, name, call, raising=False)

    def upload(self, folder_path, commit_message, path_in_repo="", ignore_patterns=(), **_):
        ignore = shutil.ignore_patterns(*ignore_patterns)
        shutil.copytree(folder_path, self.root / path_in_repo, ignore=ignore, dirs_exist_ok=True)
        self.messages.append(commit_message)
        (done := Future()).set_result(None)
        return done

    def list(self, path_in_repo, **_):
        return [SimpleNamespace(path=f"{path_in_repo}/{name}") for name in names(self.root / path_in_repo)]

    def delete(self, path, **_):
        shutil.rmtree(self.root / path)


@pytest.mark.oldest
@pytest.mark.parametrize("async_save", [False, True])
def test_checkpoints_are_pushed_and_a_run_resumes_from_the_hub(tmp_path, run, monkeypatch, async_save):
    unbroken, hub = train(tmp_path / "unbroken"), Hub(tmp_path / "hub", monkeypatch)
    pushing = {"push_to_hub": True, "hub_strategy": "checkpoint", "hub_always_push": True}
    train(run, stop=4, own={"async_save": async_save}, **pushing)
    assert [message for message in hub.messages if "step 2" in message] and "step 4" in hub.messages[-1]
    assert_same(saved_weights(hub.root), saved_weights(run / "checkpoint-4"))
    assert [each.step for each in shardckpt.checkpoints(hub.root / "last-checkpoint")] == [4]
    assert_same(train(tmp_path / "elsewhere", str(hub.root / "last-checkpoint")), unbroken)
    with pytest.raises(shardckpt.UsageError, match="needs their weights"):
        build(run, own={"export": False}, **pushing)


def embedding_trainer(folder, base, is_ours, **settings):
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    model = library.SentenceTransformer(str(base), device="cpu", local_files_only=True)
    pairs = datasets.Dataset.from_dict({"a": list("abcd"), "b": list("bcda"), "score": [0.1, 0.9, 0.3, 0.7]})
    quiet = {"report_to": [], "use_cpu": True, "max_steps": 4, "save_steps": 2, "learning_rate": 0.01}
    arguments = library.SentenceTransformerTrainingArguments(str(folder), **quiet, **settings)
    kind = ours(library.SentenceTransformerTrainer) if is_ours else library.SentenceTransformerTrainer
    return kind(model, arguments, train_dataset=pairs, loss=CosineSimilarityLoss(model))


@pytest.mark.slow
def test_sentence_transformers(tmp_path, run, monkeypatch):
    from sentence_transformers import SentenceTransformer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained(base := tmp_path / "base")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(base)
    hub = Hub(tmp_path / "hub", monkeypatch)
    embedding_trainer(tmp_path / "stock", base, False).train()
    embedding_trainer(run, base, True, push_to_hub=True).train()
    embedding_trainer(tmp_path / "resumed", base, True).train(str(run / "checkpoint-2"))
    exports = [shardckpt.convert(run, tmp_path / to, to=to, step=4).path for to in ("hf", "trainer")]

    folders = (tmp_path / "stock/checkpoint-4", run / "checkpoint-4", tmp_path / "resumed/checkpoint-4", hub.root)
    wanted, *found = (SentenceTransformer(str(Path(each)), device="cpu").encode("a b") for each in (*folders, *exports))
    assert all((each == wanted).all() for each in found)
    assert [each.step for each in shardckpt.checkpoints(run)] == [2, 4]


@pytest.mark.oldest
def test_the_stock_trainer_does_not_go_on_with_the_weights_alone(run):
    train(run, stop=2)
    with pytest.raises(ValueError, match="convert --to trainer"):
        train(run, kind=transformers.Trainer, resume=True, stop=4)
