"""The steps at which a save that may wait would not resume exactly."""

from collections.abc import Mapping
from typing import Any

from shardckpt.data.loader import DataLoader
from shardckpt.format.trees import leaves
from shardckpt.state.framework import Frameworks
from shardckpt.state.target import Target


class Boundaries:
    def __init__(self, target: Any, frameworks: Frameworks) -> None:
        self._accumulation_checks = Target(target, frameworks).accumulation_checks
        entries = leaves(dict(target)) if isinstance(target, Mapping) else ()
        self._loaders = [leaf for _, leaf in entries if isinstance(leaf, DataLoader)]
        self._epochs = [loader.epoch for loader in self._loaders]
        self._has_just_waited = False

    def is_whole(self) -> bool:
        """Call it once a step."""
        if any(is_accumulating() for is_accumulating in self._accumulation_checks):
            return False
        return not (self._loaders and self._has_ended_an_epoch())

    def _has_ended_an_epoch(self) -> bool:
        """A resumed loop would begin with the next, and skip what follows this one, such as a scheduler's step."""
        before, self._epochs = self._epochs, [loader.epoch for loader in self._loaders]
        self._has_just_waited = before != self._epochs and not self._has_just_waited  # an epoch may be one step long
        return self._has_just_waited
