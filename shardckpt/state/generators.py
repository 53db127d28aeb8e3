"""The process's global random generators, which every save records and a resume restores."""

import random
from typing import Any

import numpy as np
import torch

from shardckpt.gpu import cuda


def place_in_job() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    ranks = torch.distributed
    return (ranks.get_rank(), ranks.get_world_size()) if ranks.is_available() and ranks.is_initialized() else (0, 1)


def capture_globals() -> dict[str, Any]:
    on_gpus, current_gpu = cuda.generator_states()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": _bytes(torch.get_rng_state()),
        "cuda": [_bytes(state) for state in on_gpus],
        "cuda_device": current_gpu,
        **_other_accelerators(),
        "job": place_in_job(),
    }


def restore_globals(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(_byte_tensor(saved["torch"]))
    cuda.set_generator_states(list(map(_byte_tensor, saved["cuda"])), saved["cuda_device"])
    if saved.get("mps") and torch.backends.mps.is_available():
        torch.mps.set_rng_state(_byte_tensor(saved["mps"][0]))
    if saved.get("xpu") and torch.xpu.is_available():
        _restore_xpus(list(map(_byte_tensor, saved["xpu"])), saved["xpu_device"])


def _other_accelerators() -> dict[str, Any]:
    """Like CUDA, an idle XPU is not asked, since that would start it."""
    found: dict[str, Any] = {}
    if torch.backends.mps.is_available():
        found["mps"] = [_bytes(torch.mps.get_rng_state())]
    if torch.xpu.is_initialized():
        found["xpu"] = [_bytes(torch.xpu.get_rng_state(device)) for device in range(torch.xpu.device_count())]
        found["xpu_device"] = torch.xpu.current_device()
    return found


def _restore_xpus(states: list[torch.Tensor], was_current: int) -> None:
    current = torch.xpu.current_device()  # which starts it, or the states would only be queued
    for device, state in enumerate(states[: torch.xpu.device_count()]):
        torch.xpu.set_rng_state(state, device)
    torch.xpu.set_rng_state(states[was_current], current)


def _bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
