"""torchdata's StatefulDataLoader."""

from functools import partial
from typing import Any

from shardckpt.frameworks.accelerate.accelerator import bare_loader
from shardckpt.state.framework import Framework
from shardckpt.state.pytorch import is_instance
from shardckpt.state.stateful import Stateful

_GENERATOR = "shardckpt_generator"


class TorchData(Framework):
    def stateful(self, value: object) -> Stateful | None:
        if not is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader"):
            return None
        # Even where all ranks were at the same batch, that is another place in the data at another world size.
        return Stateful(partial(_state_of, value), partial(_load_state, value), is_per_rank=True)


def _state_of(loader: Any) -> Any:
    """With the loader's own generator, which shuffles the next epoch and which its state_dict() leaves out."""
    state, generator = loader.state_dict(), bare_loader(loader).generator
    return state if generator is None else {**state, _GENERATOR: generator.get_state()}


def _load_state(loader: Any, state: dict[str, Any]) -> None:
    generator_state, bare = state.pop(_GENERATOR, None), bare_loader(loader)
    loader.load_state_dict(state)
    # Making its iterator draws a seed. An unbroken run made it before the save, so it has to be made now, before
    # the generators are restored.
    bare.state_dict()
    if generator_state is not None and bare.generator is not None:
        bare.generator.set_state(generator_state)
