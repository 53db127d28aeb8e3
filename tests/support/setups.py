"""One small model under every framework, and its whole state as each framework itself gathers it."""

import json
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

MOMENTS = ("exp_avg", "exp_avg_sq")


class Model(nn.Module):
    """Odd sizes, a tie, a frozen layer, a buffer, and a tensor with fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.up, self.down = nn.Linear(7, 12), nn.Linear(12, 7)
        self.gate = nn.Linear(7, 1)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(7).bfloat16().float())  # zero.Init makes buffers 16-bit

    def forward(self, tokens):
        hidden = self.frozen(self.embed(tokens))
        hidden = hidden + self.offset.to(hidden.dtype)
        hidden = self.down(self.up(hidden).tanh())
        return self.head(hidden * self.gate(hidden).sigmoid()).float().square().mean()


def groups(model):
    trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for name, parameter in trainable if name.endswith("weight")]},
        {"params": [parameter for name, parameter in trainable if name.endswith("bias")], "lr": 0.02},
    ]


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def tokens(step, data_rank):
    return torch.randint(11, (2, 3), generator=torch.Generator().manual_seed(100 * step + data_rank))


def whole(tensor):
    if isinstance(tensor, DTensor) and tensor.is_cuda and dist.get_backend() == "gloo":
        # full_tensor() crashes there: https://github.com/pytorch/pytorch/issues/152645
        assert tensor.placements == (Shard(0),)
        dist.all_gather_object(parts := [None] * dist.get_world_size(), tensor.detach().to_local().cpu())
        return torch.cat(parts).to(tensor.device)
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Torch:
    """plain, ddp, fsdp, hsdp, tp or fsdp+tp."""

    def __init__(self, kind, seed, device="cpu"):
        torch.manual_seed(seed)
        self.device = device
        self.module = model = Model().to(device)
        world = dist.get_world_size() if dist.is_initialized() else 1
        self.data_rank = dist.get_rank() if dist.is_initialized() else 0
        mesh = None
        if kind in ("hsdp", "fsdp+tp"):
            mesh = init_device_mesh(device, (2, world // 2), mesh_dim_names=("outer", "inner"))
        if "tp" in kind:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(model, mesh["inner"] if mesh else init_device_mesh(device, (world,)), plan)
            self.data_rank = mesh.get_local_rank("outer") if mesh else 0
        if "sdp" in kind:
            fully_shard(model, mesh=mesh["outer"] if "tp" in kind else mesh or init_device_mesh(device, (world,)))
        self.model = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
        self.optimizer = torch.optim.AdamW(groups(model), lr=0.01, foreach=False)
        self.target = {"model": self.model, "optimizer": self.optimizer, "scheduler": schedule(self.optimizer)}

    def train(self, steps):
        losses = []
        for step in steps:
            loss = self.model(tokens(step, self.data_rank).to(self.device))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.target["scheduler"].step()
            losses.append(loss.item())
        return losses

    def gathered(self):
        state = {"offset": whole(self.module.offset), "lr": [group["lr"] for group in self.optimizer.param_groups]}
        for name, parameter in self.module.named_parameters():
            state[name] = {"value": whole(parameter)}
            if fields := self.optimizer.state.get(parameter):
                state[name].update({moment: whole(fields[moment]) for moment in MOMENTS}, step=int(fields["step"]))
        return state


def engine_from_a_file(config, **arguments):
    """As with --deepspeed_config. Older versions then keep only the file's path, in their checkpoints too."""
    import deepspeed

    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        return deepspeed.initialize(config=file.name, **arguments)[0]


class DeepSpeed:
    """zero0 to zero3, then any of the options, joined by "+"."""

    def __init__(self, kind, seed, **overrides):
        import deepspeed

        stage, *options = kind.split("+")
        zero = {"stage": int(stage[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        # Otherwise stage 3 replaces F.linear for the whole process.
        zero.update(memory_efficient_linear=False, stage3_param_persistence_threshold=10)
        config = {"train_micro_batch_size_per_gpu": 2, "zero_force_ds_cpu_optimizer": False, "zero_optimization": zero}
        for option in options:
            section, fields = OPTIONS[option]
            (zero if section == "zero" else config).update(fields)
        zero.update(overrides.pop("zero", {}))
        config.update(overrides)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        torch.manual_seed(seed)
        with deepspeed.zero.Init(config_dict_or_path=config, enabled="init" in options):
            model = Model()
        own = None if "optimizer" in config else torch.optim.AdamW(groups(model), lr=0.01)
        self.target = self.engine = engine_from_a_file(
            model=model,
            model_parameters=None if own else groups(model),
            optimizer=own,
            lr_scheduler=schedule,
            config=config,
        )

    def train(self, steps):
        losses = []
        for step in steps:
            for micro in range(self.engine.gradient_accumulation_steps()):
                loss = self.engine(tokens(step, dist.get_rank() + 10 * micro).to(self.engine.device))
                self.engine.backward(loss)
                self.engine.step()
                losses.append(loss.item())
        return losses

    def gathered(self):
        import deepspeed
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        wrapper = self.engine.optimizer
        basic = getattr(wrapper, "optimizer", wrapper)
        if hasattr(wrapper, "_hp_optimizer_states_linked"):  # DeepSpeed links only the first group by itself
            wrapper._hp_optimizer_states_linked = False
            wrapper._lazy_init_hp_params_optimizer_state()
        (step,) = {int(fields["step"]) for fields in basic.state.values()}
        state = {
            "offset": whole(self.engine.module.offset).float(),
            "lr": [group["lr"] for group in basic.param_groups],
        }
        for name, parameter in self.engine.module.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter):
                weight = whole(parameter)
            state[name] = fields = {"value": weight.float()}
            if parameter.requires_grad and wrapper is basic:
                fields.update({moment: whole(basic.state[parameter][moment]) for moment in MOMENTS}, step=step)
            elif parameter.requires_grad:
                fields.update({m: whole(safe_get_full_optimizer_state(parameter, m)) for m in MOMENTS}, step=step)
                fields["value"] = whole(safe_get_full_fp32_param(parameter))
                assert torch.equal(fields["value"].to(weight.dtype), weight), name
        return state


OPTIONS = {
    "bf16": ("top", {"bf16": {"enabled": True}}),
    "fp16": ("top", {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}}),
    "acc32": ("top", {"data_types": {"grad_accum_dtype": "fp32"}}),
    "accumulate": ("top", {"gradient_accumulation_steps": 2}),
    "fused": ("top", {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}),
    "offload": ("zero", {"offload_optimizer": {"device": "cpu"}}),
    "offload_params": ("zero", {"offload_param": {"device": "cpu"}}),
    "robin": ("zero", {"round_robin_gradients": True}),
    "subgroups": ("zero", {"sub_group_size": 20}),
    "init": ("top", {}),
    "hpz": ("zero", {"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}),
    "muon": ("top", {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}),
    "allreduce": ("zero", {"reduce_scatter": False}),
    "in_memory": ("zero", {"save_muon_momentum_buffer_in_memory": True}),
    "data_first": ("top", {"use_data_before_expert_parallelism": True}),
}


def build(kind, seed):
    return (DeepSpeed if kind.startswith("zero") else Torch)(kind, seed)
