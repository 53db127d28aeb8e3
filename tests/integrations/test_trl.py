"""A fine-tune with a real framework's subclass of the Trainer."""

import os
import signal

import pytest
from support.files import names
from support.language_models import saved_weights, tiny_gpt2
from support.ranks import on_ranks
from support.trees import assert_same

import shardckpt

transformers = pytest.importorskip("transformers")
from support.trainers import DATA, TrainerMixin, weights  # noqa: E402


def fine_tune(folder, ours, kill_at=None):
    import datasets
    import peft
    import trl

    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    kind = type("Ours", (TrainerMixin, trl.SFTTrainer), {}) if ours else trl.SFTTrainer
    settings = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    trainer = kind(
        tiny_gpt2(),
        trl.SFTConfig(str(folder), report_to=[], use_cpu=True, bf16=False, save_total_limit=2, **settings),
        train_dataset=datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in DATA]),
        processing_class=transformers.ByT5Tokenizer(),
        peft_config=peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
        callbacks=[Kill()],
        **({"async_save": True} if ours else {}),
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return weights(trainer)


@pytest.mark.slow
def test_a_fine_tune_with_trl_is_killed_and_resumed(run, tmp_path):
    on_ranks(0, fine_tune, run, True, 5, dying=(0,))
    assert shardckpt.checkpoints(run)[-1].step in (2, 4)
    assert_same(on_ranks(0, fine_tune, run, True), on_ranks(0, fine_tune, tmp_path / "stock", False))
    assert names(run) == ["README.md", "checkpoint-6", "checkpoint-8"]  # the first is by trl's own hook
    assert_same(saved_weights(run / "checkpoint-8"), saved_weights(tmp_path / "stock/checkpoint-8"))
