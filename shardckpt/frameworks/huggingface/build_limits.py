"""Stops the build of a model whose config has absurd counts, which would take all time and memory."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.modules import module as modules

from shardckpt.format import limits
from shardckpt.format.trees import leaves
from shardckpt.storage import cancellation

# A config's own code makes a list of such a length, before any module is built.
_COUNT = re.compile(r"layers?$|depths?$|blocks$|stages$|labels$")
_MOST_OF_A_COUNT = 100_000
_SPARE_PARTS = 10_000
_PARTS_FOR_A_TENSOR = 20


def check_counts(config: dict[str, Any]) -> None:
    for path, value in leaves(config):
        name = next((key for key in reversed(path) if isinstance(key, str)), "")
        if type(value) is int and _COUNT.search(name):
            limits.enforce(f"The config's {name}", value, _MOST_OF_A_COUNT)


@contextmanager
def parts_in_proportion(tensors: int) -> Iterator[None]:
    """Raises once this thread has made far more modules and parameters than so many tensors could fill."""
    thread, made = threading.get_ident(), 0

    def count(*_: Any) -> None:
        nonlocal made
        if threading.get_ident() == thread:
            cancellation.check()  # a large model takes seconds
            made += 1
            if made > _SPARE_PARTS + _PARTS_FOR_A_TENSOR * tensors:
                raise ValueError(f"the config describes a model far larger than the source's {tensors:,} tensors")

    with (
        modules.register_module_module_registration_hook(count),
        modules.register_module_parameter_registration_hook(count),
    ):
        yield
