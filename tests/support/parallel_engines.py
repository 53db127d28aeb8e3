"""Small DeepSpeed engines under tensor, pipeline and expert parallelism.

A kind is options joined by "+": zero0 to zero3, a model with its degree (tp2, autotp2, pipe2, ep2, autoep2), and any
of those in setups.OPTIONS. With tp, `opaque` leaves out partition_dim, and `unmarked` every mark.
"""

import importlib
import itertools
import re
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import shardckpt
from support.setups import OPTIONS, engine_from_a_file, schedule


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(context, x, group):
        context.group = group
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.clone(), group=context.group)
        return gradient, None


class Gated(nn.Module):
    """As in Megatron: two fused column-parallel layers, and a row-parallel one whose bias every rank has."""

    def __init__(self, group, options):
        super().__init__()
        self.group, self.options, width = lambda: group, options, 12 // group.size()  # a group cannot be copied
        if "uneven" in options:
            width += 1 - 2 * group.rank()
        self.column, self.row = nn.Linear(8, 2 * width), nn.Linear(width, 8)
        self.row.bias.data.fill_(torch.initial_seed() % 7 / 10)
        self.register_buffer("gain", torch.ones(8) + (group.rank() / 8 if "drifted" in options else 0))
        for parameter in (self.column.weight, self.column.bias, self.row.weight):
            parameter.data = parameter.data.roll(group.rank(), 0) * (1 + group.rank() / 4)

    def mark(self):
        self.column.weight.requires_grad_("frozen" not in self.options)
        for parameter, axis, stride in ((self.column.weight, 0, 2), (self.column.bias, 0, 2), (self.row.weight, 1, 1)):
            if "unmarked" not in self.options:
                parameter.model_parallel = True
            if not {"opaque", "unmarked"} & self.options:
                parameter.partition_dim, parameter.partition_stride = axis, stride

    def forward(self, x):
        gate, value = self.column(_Enter.apply(x, self.group())).chunk(2, -1)
        part = (gate.sigmoid() * value) @ self.row.weight.T
        dist.all_reduce(part.data, group=self.group())
        return (part + self.row.bias) * self.gain.to(part.dtype)


class Mixture(nn.Module):
    def __init__(self, expert, size, **options):
        from deepspeed.moe.layer import MoE

        super().__init__()
        roomy = {"min_capacity": 4, "use_rts": False}
        self.moe = MoE(8, expert, num_experts=4, ep_size=size, **roomy, **options)
        for number, each in enumerate(self.moe.deepspeed_moe.experts.deepspeed_experts):
            next(each.parameters()).data += (number + dist.get_rank()) / 20

    def forward(self, x):
        return self.moe(x)[0]


def _gather_flat(output, tensor, group=None, async_op=False):
    return dist.all_gather_into_tensor(output.view(-1), tensor.reshape(-1), group, async_op)


def _mpu(size):
    mesh, mpu = dist.init_device_mesh("cpu", (dist.get_world_size() // size, size)), SimpleNamespace()
    for kind, group in zip(("data", "model"), mesh.get_all_groups(), strict=True):
        for name, getter in (("group", lambda group=group: group), ("rank", group.rank), ("world_size", group.size)):
            setattr(mpu, f"get_{kind}_parallel_{name}", getter)
    return mpu


def _sequence_mpu(size):
    """As Ulysses has it, where the sequence-parallel ranks pass for model-parallel ones."""
    mpu = _mpu(size)
    for name, getter in (
        ("group", lambda: dist.group.WORLD),
        ("rank", dist.get_rank),
        ("world_size", dist.get_world_size),
    ):
        setattr(mpu, f"get_sequence_parallel_{name}", getattr(mpu, f"get_model_parallel_{name}"))
        setattr(mpu, f"get_sequence_data_parallel_{name}", getter)
    mpu.initialize_sequence_parallel = None
    return mpu


def _pipeline(degrees, options):
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    stages, slices = degrees["pipe"], degrees.get("tp", 1)
    topology = PipeModelDataParallelTopology(stages, slices, dist.get_world_size() // stages // slices)
    group, _ = dist.new_subgroups_by_enumeration(topology.get_axis_comm_lists("model"))
    # Only the weight is tied, so each stage trains a bias of its own.
    tied = TiedLayerSpec("ends", nn.Linear, 8, 8, bias="drifted" in options)
    middle = nn.Sequential(Gated(group, options - {"drifted"})) if slices > 1 else LayerSpec(nn.LayerNorm, 8)
    layers = [LayerSpec(nn.Linear, 8, 13), torch.tanh, LayerSpec(nn.Linear, 13, 8), middle]
    if "ep" in degrees:  # in every stage, since all ranks make the experts' groups together
        layers = [Mixture(nn.Linear(8, 8), degrees["ep"]), *layers, Mixture(nn.Linear(8, 8), degrees["ep"])]
    layers = [tied, *layers, LayerSpec(nn.Linear, 8, 8), tied]
    return PipelineModule(layers, topology=topology, loss_fn=_loss, partition_method="uniform", seed_layers=False)


def language_model(options=()):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes.update(vocab_size=32, num_hidden_layers=1, use_cache=False, pad_token_id=0, eos_token_id=1, bos_token_id=2)
    if "experts" in options:
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=4, **sizes))
    if "fused_qkv" in options:
        model = transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes))
        model._tp_plan = model.config.base_model_tp_plan = None  # so that AutoTP goes by its own rules
        return model
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings="tied" in options, **sizes))


def _loss(output, wanted):
    return (output.float() - wanted.float()).square().mean()


def _model(degrees, options, config):
    """The model, and the mpu if it needs one."""
    if "pipe" in degrees:
        config["pipeline"] = {"pipe_partitioned": False, "grad_partitioned": False}
        return _pipeline(degrees, options), None
    if "autotp" in degrees:
        config["tensor_parallel"] = {"autotp_size": degrees["autotp"]}
        return language_model(options), None
    if "autoep" in degrees:
        config["expert_parallel"] = {"enabled": True, "autoep_size": degrees["autoep"], "use_grouped_mm": False}
        return language_model({"experts"}), None
    layers, mpu = [nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 8)], None
    if "ulysses" in degrees:
        mpu = _sequence_mpu(degrees["ulysses"])
    if "wide" in options:  # DeepSpeed swaps out only what is a megabyte or more
        layers += [nn.Linear(8, 70_001), nn.Linear(70_001, 8), nn.Linear(8, 8).requires_grad_(False)]
    if "squares" in options:  # whose shapes do not show a transposition, and even sizes, as ZenFlow needs
        layers = [nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8), nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)]
    if "tp" in degrees:
        mpu = _mpu(degrees["tp"])
        layers.append(Gated(mpu.get_model_parallel_group(), options))
    if "ep" in degrees and "sliced_experts" in options:
        expert = Gated(mpu.get_model_parallel_group(), options)
        layers.append(Mixture(expert, degrees["ep"], enable_expert_tensor_parallelism=True))
    elif "ep" in degrees:
        layers.append(Mixture(nn.Linear(8, 8), degrees["ep"]))
    return nn.Sequential(*layers), mpu


class Parallel:
    def __init__(self, kind, seed, zero=(), **overrides):
        import deepspeed
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        options = set(kind.split("+"))
        degrees = {match[1]: int(match[2]) for each in options if (match := re.fullmatch(r"([a-z]+)(\d)", each))}
        small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "memory_efficient_linear": False}
        zero = {"stage": degrees["zero"], "stage3_param_persistence_threshold": 10, **small, **dict(zero)}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "steps_per_print": 1000}
        config.update(zero_force_ds_cpu_optimizer=False, zero_allow_untested_optimizer=True, **overrides)
        for section, fields in (OPTIONS[option] for option in sorted(options & OPTIONS.keys())):
            (zero if section == "zero" else config).update(fields)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        importlib.reload(deepspeed.utils.groups)  # which keeps the last engine's layout for the whole process
        if "tp" in degrees and "ep" in degrees:  # unlike NCCL, gloo minds the shapes in which MoE gathers its tokens
            deepspeed.comm.all_gather_into_tensor = _gather_flat
        torch.manual_seed(seed)
        model, mpu = _model(degrees, options, config)
        for module in model.modules():
            if isinstance(module, Gated):
                module.mark()
        groups = [{"name": "all", "params": [each for each in model.parameters() if each.requires_grad]}]
        if "ep" in degrees:
            groups = split_params_into_different_moe_groups_for_optimizer(groups)
        if "autoep" in degrees:  # whose experts the engine makes, and then groups
            config.setdefault("optimizer", {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}})
            groups = None
        optimizer = None if "optimizer" in config else _optimizer(options)(groups, lr=0.01)
        self.reads_tokens = hasattr(model, "config")
        self.engine = engine_from_a_file(
            model=model, model_parameters=groups, optimizer=optimizer, lr_scheduler=schedule, mpu=mpu, config=config
        )
        for parameter in model.parameters() if "unmapped" in options else ():  # as AutoEP was at first
            vars(parameter).pop("ds_autoep_uc_meta", None)

    def _batch(self, seed):
        torch.manual_seed(seed)  # MoE's gate draws from it too
        dtype = next(self.engine.module.parameters()).dtype
        return batch(self.reads_tokens, dtype)

    def _loss(self, x, wanted):
        return self.engine(x, labels=x).loss if self.reads_tokens else _loss(self.engine(x), wanted)

    def train(self, steps):
        engine, losses = self.engine, []
        engine.train()
        for step in steps:
            data = self._batch(100 * step + 1 + dist.get_rank(engine.data_parallel_group))
            if engine.pipeline_parallelism:
                loss = engine.train_batch(itertools.repeat(data))
            else:
                engine.backward(loss := self._loss(*data))
                engine.step()
            losses.append(loss.item())
        return losses

    def evaluate(self):
        """On a batch that is the same for every layout."""
        self.engine.eval()
        if self.engine.pipeline_parallelism:
            return self.engine.eval_batch(itertools.repeat(self._batch(0))).item()
        with torch.no_grad():
            return self._loss(*self._batch(0)).item()


def convert_stock(engine, root, **options):
    engine.save_checkpoint(str(root / "stock"), **options)
    if dist.get_rank() == 0:
        shardckpt.convert(root / "stock", root / "converted")
    dist.barrier()
    return root / "converted"


def continues_exactly(kind, root, **options):
    """From our checkpoint in a fresh engine, and from a conversion of DeepSpeed's in one that has stepped."""
    converts = options.pop("converts", True)
    first = Parallel(kind, 0, **options)
    first.train(range(2))
    shardckpt.save(first.engine, root / "live")
    first.train([2])
    shardckpt.save(first.engine, root / "live")
    if converts:
        convert_stock(first.engine, root)
    expected = first.train(range(3, 6))
    second = Parallel(kind, 1, **options)
    second.evaluate()  # which leaves gathered parameters behind
    for run in ("live", "converted" if converts else "live"):
        assert shardckpt.resume(second.engine, root / run) == 3
        assert second.train(range(3, 6)) == expected, (kind, run)


def batch(of_tokens, dtype=torch.float32):
    return (torch.randint(32, (4, 8)), None) if of_tokens else tuple(torch.randn(2, 4, 8).to(dtype))


def _optimizer(options):
    if "blocks" in options:
        return Blockwise
    return torch.optim.Adafactor if "adafactor" in options else torch.optim.AdamW


class Blockwise(torch.optim.Optimizer):
    """Like the 8-bit optimizers, it has state for each block of five elements."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state, blocks = self.state[parameter], parameter.grad.reshape(-1).split(5)
                state["peak"] = state.get("peak", 0) / 2 + torch.stack([block.abs().max() for block in blocks])
                scale = state["peak"].repeat_interleave(5)[: parameter.numel()].view_as(parameter)
                parameter -= group["lr"] * parameter.grad / (scale + 1e-6)
