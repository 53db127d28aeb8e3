"""An Accelerator as the target of save and resume."""

import pytest
import torch
from support.ranks import on_ranks
from support.trees import assert_same, frozen, network

import shardckpt

accelerate = pytest.importorskip("accelerate")


def fsdp1_plugin():
    """accelerate starts FSDP only where it believes that it has GPUs."""
    state = accelerate.PartialState(cpu=True)
    state.distributed_type, state.device = accelerate.DistributedType.MULTI_GPU, torch.device("cpu")
    return accelerate.FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True)


def train(run, stop, stage):
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}}
    accelerator = accelerate.Accelerator(
        cpu=not stage,
        deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config) if stage == 2 else None,
        fsdp_plugin=fsdp1_plugin() if stage == "fsdp1" else None,
        dataloader_config=accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True),
    )
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = torch.utils.data.DataLoader(torch.arange(96.0).view(16, 6) / 50, 2, shuffle=True)
    model, optimizer, scheduler, data = accelerator.prepare(model, optimizer, scheduler, data)
    assert isinstance(model, torch.distributed.fsdp.FullyShardedDataParallel) == (stage == "fsdp1")
    custom = torch.nn.Linear(1, 1)
    accelerator.register_for_checkpointing(custom)
    step, losses = shardckpt.resume(accelerator, run), []
    while step < stop:
        for batch in data:
            loss = model(batch).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            custom.bias.data += 1
            step += 1
            losses.append(loss.item())
            if step == stop:
                shardckpt.save(accelerator, run, step=step)
                break
    return losses, frozen(custom)


@pytest.mark.parametrize(
    "world, stage, pause",
    [pytest.param(0, 0, 11, marks=pytest.mark.oldest), (0, 0, 8), (2, 0, 6), (2, 2, 6), (2, "fsdp1", 6)],
)
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, run, world, stage, pause):
    pytest.importorskip("torchdata")
    unbroken = on_ranks(world, train, tmp_path / "unbroken", 20, stage)
    first, second = (on_ranks(world, train, run, stop, stage) for stop in (pause, 20))
    for rank, (losses, custom) in enumerate(unbroken):
        assert first[rank][0] + second[rank][0] == losses
        assert_same(second[rank][1], custom)
