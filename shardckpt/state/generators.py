"""Random generators: the process's global ones, and generator objects in a target."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from shardckpt.gpu import cuda


class Stateful(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]
    is_per_rank: bool = False  # even equal states mean something else at another world size


def as_stateful(value: Any) -> Stateful | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def place_in_job() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    ranks = torch.distributed
    return (ranks.get_rank(), ranks.get_world_size()) if ranks.is_available() and ranks.is_initialized() else (0, 1)


def capture_globals() -> dict[str, Any]:
    on_gpus, current_gpu = cuda.generator_states()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy().tobytes(),
        "cuda": [state.numpy().tobytes() for state in on_gpus],
        "cuda_device": current_gpu,
        "job": place_in_job(),
    }


def restore_globals(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(_byte_tensor(saved["torch"]))
    cuda.set_generator_states(list(map(_byte_tensor, saved["cuda"])), saved["cuda_device"])


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
