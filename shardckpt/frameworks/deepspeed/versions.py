"""What happens when a version of DeepSpeed lacks something that we rely on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shardckpt.errors import UnsupportedError

SUPPORTED = "0.15 to 0.20"
USE_STOCK = "Use engine.save_checkpoint() and engine.load_checkpoint() for this engine."


@contextmanager
def internals() -> Iterator[None]:
    """Around every use of DeepSpeed's private attributes. It works as a decorator too."""
    try:
        yield
    except AttributeError as error:
        version = sys.modules["deepspeed"].__version__
        raise UnsupportedError(
            f"DeepSpeed {version} keeps its state in a way that shardckpt does not know: {error}. "
            f"Versions {SUPPORTED} are supported. {USE_STOCK}"
        ) from error
