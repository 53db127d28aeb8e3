"""torchdata's StatefulDataLoader."""

from typing import Any

from shardckpt.state.frameworks.accelerate import bare_loader
from shardckpt.state.frameworks.pytorch import is_instance

_GENERATOR = "shardckpt_generator"


def is_loader(item: object) -> bool:
    return is_instance(item, "torchdata.stateful_dataloader", "StatefulDataLoader")


def state_of(loader: Any) -> Any:
    """With the loader's own generator, which shuffles the next epoch and which its state_dict() leaves out."""
    state, generator = loader.state_dict(), bare_loader(loader).generator
    return state if generator is None else {**state, _GENERATOR: generator.get_state()}


def load_state(loader: Any, state: dict[str, Any]) -> None:
    generator_state, bare = state.pop(_GENERATOR, None), bare_loader(loader)
    loader.load_state_dict(state)
    # Making its iterator draws a seed. An unbroken run made it before the save, so it has to be made now, before
    # the generators are restored.
    bare.state_dict()
    if generator_state is not None and bare.generator is not None:
        bare.generator.set_state(generator_state)
