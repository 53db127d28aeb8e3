"""How an object gives and takes its state: by state_dict(), or as a random generator does."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from shardckpt.format.trees import ABSENT


class Stateful(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]
    is_per_rank: bool = False  # even equal states mean something else at another world size
    is_one_value: bool = True  # False where the ranks' entries add up, as those of a plain dict do
    problem_with: Callable[[Any], str | None] | None = None  # for an object that can tell beforehand what it refuses


def present_state(stateful: Any) -> Any:
    with suppress(Exception):  # some objects have no state before their first use
        return stateful.state_dict()
    return ABSENT


def as_stateful(value: Any) -> Stateful | None:
    """None unless it is a random generator."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None
