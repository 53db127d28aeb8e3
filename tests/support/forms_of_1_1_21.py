"""A job for each way in which 1.1.21 stored what differs between ranks.

Each takes a seed, and gives its target and a function that shows what this rank has.
tests/data/release-1.1.21 holds what 1.1.21 saved of them with seed 0, and what each rank had then.
"""

import dataclasses
from collections import OrderedDict

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_leaves_with_path

import shardckpt
from support.parallel_engines import Parallel
from support.rank_states import Holder


def local(tensor):
    tensor = tensor._local_tensor if type(tensor) is DTensor else tensor
    return (tensor.dequantize() if hasattr(tensor, "codes") else tensor).detach().clone().contiguous()


def numbers_in(tree):
    leaves = tree_leaves_with_path(tree)
    numbers = ((path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor | int | float))
    return {keystr(path): local(leaf if torch.is_tensor(leaf) else torch.tensor(leaf)) for path, leaf in numbers}


def stepped(model, seed, kind=torch.optim.AdamW, width=4):
    optimizer = kind(model.parameters(), lr=0.1)
    torch.manual_seed(seed)
    model(torch.randn(3, width)).square().mean().backward()
    optimizer.step()
    return model, optimizer


def as_job(model, optimizer):
    return {"model": model, "optimizer": optimizer}, lambda: [model.state_dict(), optimizer.state_dict()["state"]]


def pairs():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("pair", "part"))


def drifted(seed):
    torch.manual_seed(seed)
    return as_job(*stepped(nn.Linear(4, 4), seed + dist.get_rank()))


def drifted_hsdp(seed):
    torch.manual_seed(seed + dist.get_rank() // 2)
    return as_job(*stepped(fully_shard(nn.Linear(4, 4), mesh=pairs()), seed))


def stages(seed):
    torch.manual_seed(seed + dist.get_rank() // 2)
    return as_job(*stepped(fully_shard(nn.Linear(4, 4), mesh=pairs()["part"]), seed))


def stages_by_position(seed):
    stage = dist.get_rank() // 2
    torch.manual_seed(seed + stage)
    layers = nn.Sequential(OrderedDict({f"layer{stage}": nn.Linear(4, 4)}))
    model, optimizer = stepped(fully_shard(layers, mesh=pairs()["part"]), seed)
    return {"model": model, "optimizers": Holder([optimizer])}, as_job(model, optimizer)[1]


def experts(seed):
    torch.manual_seed(seed + dist.get_rank())
    model = nn.Linear(4, 4, bias=False)
    shardckpt.per_rank(model.weight)
    return as_job(*stepped(model, seed))


def values(seed):
    own = seed + dist.get_rank()
    inner = Holder({"seen": [own] * 2, "mean": torch.full((2,), own / 2)})
    target = {"position": own, "hidden": torch.full((3,), float(own)), "object": inner, "same": seed}
    return target, lambda: {**target, "object": inner.state}


@dataclasses.dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    position: int


def _in_a_dataclass(seed, position):
    torch.manual_seed(seed)
    job = Job(*stepped(fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,))), seed), position)
    return {"job": job}, lambda: [as_job(job.model, job.optimizer)[1](), job.position]


def shared_dataclass(seed):
    return _in_a_dataclass(seed, seed)


def own_dataclass(seed):
    return _in_a_dataclass(seed, seed + dist.get_rank())


def _low_bit(seed, rows):
    from torchao.optim import AdamW8bit

    torch.compile = lambda function, **_: function
    torch.manual_seed(seed)
    model = fully_shard(nn.Linear(4096, rows, bias=False), mesh=init_device_mesh("cpu", (2,)))
    return as_job(*stepped(model, seed, AdamW8bit, 4096))


def low_bit(seed):
    return _low_bit(seed, 2)


def low_bit_on_one_rank(seed):
    return _low_bit(seed, 1)


def data_loader(seed):
    loader = shardckpt.DataLoader(torch.arange(40), batch_size=4, shuffle=True, seed=7)
    batches = iter(loader)
    for _ in range(1 if seed else 2):
        next(batches)
    return {"data": loader}, lambda: list(loader)


def _engine(kind, seed):
    (setup := Parallel(kind, seed)).train(range(2))
    return setup.engine, lambda: setup.train(range(2, 5))


def model_parts(seed):
    return _engine("zero1+tp2+drifted", seed)


def slices(seed):
    return _engine("zero1+tp2+opaque", seed)


def partitions(seed):
    return _engine("zero2+blocks", seed)


JOBS = {
    **dict.fromkeys((drifted_hsdp, stages, stages_by_position), 4),
    **dict.fromkeys((drifted, experts, values, shared_dataclass, own_dataclass, low_bit, low_bit_on_one_rank), 2),
    **dict.fromkeys((data_loader, model_parts, slices, partitions), 2),
}


def expected_file(root, job):
    return root / job.__name__ / f"rank{dist.get_rank()}.safetensors"


def freeze(root, job):
    """How the fixtures were made. 1.1.21 refused replicas that differed at a process's first save."""
    target, shown = job(0)
    if job is drifted:
        equal = nn.Linear(4, 4).apply(lambda layer: [nn.init.zeros_(each) for each in layer.parameters()])
        shardckpt.save(as_job(*stepped(equal, 0))[0], root / job.__name__ / "run", step=1)
    shardckpt.save(target, root / job.__name__ / "run", step=2, keep=1)
    safetensors.torch.save_file(numbers_in(shown()), expected_file(root, job))
