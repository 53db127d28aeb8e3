"""What a framework can add to a save."""

from shardckpt.ranks.team import Team
from shardckpt.state.capture import Capture
from shardckpt.state.target import Target


class SaveHooks:
    def capture(self, target: Target, team: Team) -> Capture | None:
        """For a target that the ranks have to talk about first. All of them call it."""
        return None
