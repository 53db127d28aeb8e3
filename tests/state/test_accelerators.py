"""The generators of accelerators other than CUDA, and the device that a new tensor gets."""

import pytest
import torch
from support.rank_states import Holder

import shardckpt
from shardckpt.loading.plan import reads


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_the_generator_of_the_accelerator_in_use_is_resumed(run, monkeypatch, kind):
    module, generator = getattr(torch, kind), torch.Generator()
    monkeypatch.setattr(torch.backends.mps if kind == "mps" else module, "is_available", lambda: True)
    monkeypatch.setattr(module, "get_rng_state", lambda device=0: generator.get_state())
    monkeypatch.setattr(module, "set_rng_state", lambda state, device=0: generator.set_state(state))
    for name, value in {"is_initialized": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(module, name, lambda value=value: value, raising=False)

    shardckpt.save({"epoch": 1}, run, step=1)
    unbroken = torch.rand(3, generator=generator)
    shardckpt.resume({"epoch": 0}, run)
    assert torch.equal(torch.rand(3, generator=generator), unbroken)


class OnSecondGpu(torch.Tensor):
    device = torch.device("cuda:1")
    is_cpu = False


@pytest.mark.parametrize(
    "live, other, expected",
    [
        (torch.ones(2).as_subclass(OnSecondGpu), None, "cuda:1"),
        (None, torch.ones(2).as_subclass(OnSecondGpu), "cuda:1"),
        (torch.empty(0), torch.ones(2).as_subclass(OnSecondGpu), "cuda:1"),
        (torch.ones(2), torch.ones(2).as_subclass(OnSecondGpu), "cpu"),
        (None, torch.ones(2), "cpu"),
    ],
)
def test_a_tensor_from_a_gpu_goes_to_this_rank_s_device_and_not_the_first(run, monkeypatch, live, other, expected):
    shardckpt.save({"object": Holder({"sums": torch.ones(2)})}, run)
    asked, allocate = [], reads.allocate
    monkeypatch.setattr(
        "shardckpt.shards.reading.stored.StoredTensor.device", property(lambda _: "cuda", lambda *_: None)
    )
    monkeypatch.setattr(reads, "allocate", lambda *given: asked.append(str(given[2])) or allocate(*given[:2]))
    shardckpt.load({"object": Holder({"sums": live}), "other": other}, run, skip=["other"], check_first=False)
    assert asked == [expected]
