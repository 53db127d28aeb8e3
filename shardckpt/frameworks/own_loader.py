"""shardckpt's own DataLoader, which can say before a load whether it will take a state."""

from shardckpt.data.loader import DataLoader
from shardckpt.state.framework import Framework
from shardckpt.state.stateful import Stateful


class OwnLoader(Framework):
    def stateful(self, value: object) -> Stateful | None:
        if not isinstance(value, DataLoader):
            return None
        return Stateful(value.state_dict, value.load_state_dict, problem_with=value.problem_with)
