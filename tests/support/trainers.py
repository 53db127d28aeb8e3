"""A tiny GPT-2 under the Hugging Face Trainer."""

import os

import torch
import transformers

import shardckpt
from shardckpt.integrations.transformers import Trainer, TrainerMixin
from support.files import flip, shards
from support.language_models import tiny_gpt2, with_lora
from support.setups import whole

DATA = [{"input_ids": row, "labels": row} for row in torch.randint(50, (24, 8), generator=torch.manual_seed(0))]


class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
    pass


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def zero(stage):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    automatic = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    return {"deepspeed": {"zero_optimization": {"stage": stage, **buckets}, **automatic}}


def build(folder, kind=Trainer, stop=None, lora=False, own=None, model=None, **settings):
    defaults = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    quiet = {"disable_tqdm": True, "report_to": [], "logging_steps": 1, "use_cpu": True, "optim": "adamw_torch"}
    if torch.distributed.is_initialized():
        quiet["ddp_backend"] = "gloo"
    arguments = (transformers.Seq2SeqTrainingArguments if kind is Seq2Seq else transformers.TrainingArguments)(
        str(folder), **{**defaults, **quiet, **settings}
    )
    model = model or (with_lora(tiny_gpt2(), **{} if lora is True else lora) if lora else tiny_gpt2())
    return kind(model, arguments, train_dataset=DATA, eval_dataset=DATA[:4], callbacks=[StopAt(stop)], **own or {})


def weights(trainer):
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param

        return {
            name: safe_get_full_fp32_param(p).clone() for name, p in trainer.model.named_parameters() if p.requires_grad
        }
    return {name: whole(parameter).clone() for name, parameter in trainer.model.named_parameters()}


def train(folder, resume=None, options=None, **more):
    trainer = build(folder, **options or {}, **more)
    trainer.train(resume_from_checkpoint=resume)
    return weights(trainer), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def as_if_on_gpus(plain_device=False):
    """accelerate starts FSDP only where it believes that it has GPUs."""
    from accelerate import PartialState
    from accelerate.utils import DistributedType

    arguments = transformers.TrainingArguments
    devices = arguments.__dict__["_setup_devices"]

    def setup_devices(self):
        device = devices.__get__(self, arguments)
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        if plain_device:  # FSDP1 refuses "cpu:0"
            PartialState._shared_state["device"] = torch.device("cpu")
        return device

    arguments._setup_devices = property(setup_devices)


def train_sharded(folder, resume, options, version=2):
    as_if_on_gpus(plain_device=version == 1)
    if transformers.__version__.startswith("4."):
        os.environ["FSDP_VERSION"] = str(version)
    trainer = build(
        folder,
        **options,
        fsdp="full_shard",
        fsdp_config={"version": version, **({"sync_module_states": False} if version == 1 else {})},
    )
    trainer.train(resume_from_checkpoint=resume)
    if version == 1:
        with trainer.model.summon_full_params(trainer.model):
            return weights(trainer), None
    assert trainer.is_fsdp_enabled and all(hasattr(p, "placements") for p in trainer.model.parameters())
    return weights(trainer), None


def damage(folder, part):
    """Flips a bit of one of the checkpoint's weights, or of its optimizer state."""
    state = shardckpt.read(folder)
    tensor = state["model"] if part == "model" else next(iter(state["optimizer"]["state"].values()))
    data = max(tensor.values(), key=torch.numel).numpy().tobytes()[:32]
    file = next(file for file in shards(shardckpt.checkpoints(folder)[-1].path) if data in file.read_bytes())
    flip(file, file.read_bytes().index(data))
