"""The options of a save, checked before anything else happens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from numbers import Real
from typing import Any, NamedTuple

from shardckpt.errors import UsageError
from shardckpt.format import limits
from shardckpt.format.beside import Beside
from shardckpt.format.manifest import Metrics
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.folders import Committed
from shardckpt.run.pins import DEFAULT_PIN, pin_file
from shardckpt.run.retention import Retention
from shardckpt.saving.places import Places
from shardckpt.storage.location import Location


class LocalTier(NamedTuple):
    """The run for which a save goes to a local tier."""

    run: str  # its id
    home: str  # its durable folder
    newest: Committed | None  # there, on the first rank


@dataclass(frozen=True)
class WriteOptions:
    places: Places
    reuse: bool = True
    retention: Retention = field(default_factory=Retention)
    pin: bool | str = False
    metrics: Metrics = field(default_factory=dict)
    compress: bool = False
    verify: bool = False
    check_space: bool = True
    wait_for_space: float = 0
    progress: ProgressCallback | None = None
    is_partial: bool = False
    tier: LocalTier | None = None
    # Each is called on the first rank with the checkpoint's folder.
    when_claimed: Callable[[Location], object] = lambda _: None
    before_commit: Callable[[Location], Beside] = lambda _: {}  # gives the digests of the files beside it
    after_commit: Callable[[Location], object] = lambda _: None

    def __post_init__(self) -> None:
        if self.pin_label:
            pin_file(self.pin_label)

    @property
    def pin_label(self) -> str | None:
        if isinstance(self.pin, str):
            return self.pin or None
        return DEFAULT_PIN if self.pin else None


def checked_metrics(given: Mapping[str, Any] | None) -> Metrics:
    """Takes Python's, NumPy's and torch's scalars."""
    if given is None:
        return {}
    if len(given) > limits.METRICS:
        raise UsageError(f'metrics is a dict of up to {limits.METRICS} numbers, such as {{"loss": 0.5}}.')
    metrics = {}
    for name, value in given.items():
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= limits.METRIC_NAME_CHARACTERS):
            raise UsageError(
                f"metrics are named by up to {limits.METRIC_NAME_CHARACTERS} characters, not {name!r:.80}."
            )
        number = value.item() if hasattr(value, "item") and prod(getattr(value, "shape", (0,))) == 1 else value
        if not isinstance(number, Real):
            raise UsageError(f"metrics[{name!r}] has to be one real number, not {value!r:.80}.")
        metrics[str(name)] = int(number) if isinstance(number, int) and abs(number) < 1 << 63 else float(number)
    return metrics
