"""Random generators: the process's global ones, and generator objects in a target."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Stateful(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def as_stateful(value: Any) -> Stateful | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def capture_globals() -> dict[str, Any]:
    # Asking an idle CUDA for its state would start it.
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy().tobytes(),
        "cuda": [state.numpy().tobytes() for state in cuda],
        "cuda_device": torch.cuda.current_device() if cuda else None,
    }


def restore_globals(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(_byte_tensor(saved["torch"]))
    if saved["cuda"] and torch.cuda.is_available():
        # This starts CUDA. Until then torch would only queue the states, and a queued manual_seed would run last.
        current = torch.cuda.current_device()
        for device, state in enumerate(saved["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(_byte_tensor(state), device)
        torch.cuda.set_rng_state(_byte_tensor(saved["cuda"][saved["cuda_device"]]), current)


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
