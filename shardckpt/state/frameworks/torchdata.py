"""torchdata's StatefulDataLoader."""

from typing import Any

from shardckpt.state.frameworks.accelerate import bare_loader
from shardckpt.state.frameworks.pytorch import is_instance


def is_loader(item: object) -> bool:
    return is_instance(item, "torchdata.stateful_dataloader", "StatefulDataLoader")


def start_iterator(loader: Any) -> None:
    """Makes the loader's iterator now, which draws a seed from torch's generator."""
    bare_loader(loader).state_dict()
