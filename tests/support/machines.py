"""Jobs on imitated machines. A layout such as "aab" has a letter for each rank, and each letter is a folder."""

import shutil

import torch
import torch.distributed as dist

import shardckpt
from shardckpt.shards.writing import packing
from support.ranks import on_ranks

ROWS, COLUMNS = 60, 2048


def whole(step):
    rows = torch.arange(ROWS * COLUMNS, dtype=torch.float32).view(ROWS, COLUMNS)
    return {"rows": rows + step, "frozen": -rows, "everywhere": rows[:40] * step, "step": step}


def state(step):
    """This rank's part. Nothing of it depends on the number of ranks."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    tree, start, stop = whole(step), ROWS * rank // size, ROWS * (rank + 1) // size
    frozen = torch.nn.Parameter(tree["frozen"][start:stop].clone(), requires_grad=False)
    for name, part in (("rows", tree["rows"][start:stop].clone()), ("frozen", frozen)):
        tree[name] = shardckpt.sharded(part, shape=[ROWS, COLUMNS], offset=[start, 0])
    return tree


def blank():
    tree = state(0)
    tree["frozen"].data.zero_()
    return tree


def step_in(tree):
    """That of which it is the whole state."""
    expected = state(tree["step"])
    assert all(torch.equal(tree[name], expected[name]) for name in ("rows", "frozen", "everywhere"))
    return tree["step"]


def save(local, *steps, **options):
    return [shardckpt.save(state(step), local, step=step, **options) for step in steps]


def resume(local, **options):
    step = shardckpt.resume(tree := blank(), local, **options)
    assert step == 0 or step_in(tree) == step
    return step


def listed(local):
    return [(each.step, each.status) for each in shardckpt.checkpoints(local)]


def _on_a_machine(root, layout, copies, work, arguments, options):
    packing.SHARD_BYTES = 128 << 10
    try:
        return work(shardckpt.NodeLocal(root / layout[dist.get_rank()], copies=copies), *arguments, **options)
    except shardckpt.ShardckptError as error:
        return error


def job(root, layout, work, *arguments, copies=2, dying=(), **options):
    """What `work(NodeLocal, ...)` returned on each rank, or the error of ours that it raised."""
    return on_ranks(len(layout), _on_a_machine, root, layout, copies, work, arguments, options, dying=dying)


def agreed(root, layout, work, *arguments, **options):
    first, *others = job(root, layout, work, *arguments, **options)
    assert all(each == first for each in others), (first, others)
    return first


def refusal(kind, root, layout, work, *arguments, **options):
    errors = job(root, layout, work, *arguments, **options)
    assert all(isinstance(each, kind) for each in errors), errors
    return str(errors[0])


def holders(root, step):
    """The machines that have each shard."""
    found = {}
    for file in sorted(root.glob(f"?/step-{step:08d}*/*.safetensors")):
        found.setdefault(file.name, []).append(file.parents[1].name)
    return found


def poured(root, machines):
    for machine in machines:
        shutil.copytree(root / machine, root / "poured", dirs_exist_ok=True)
    return root / "poured"
