"""What a process keeps of the runs that it saves to: what it has seen there, and the pruning that is still going on."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from shardckpt.run.scanning import RememberingScanner
from shardckpt.run.trainer.scanning import OutputScanner
from shardckpt.saving.draft import Identity
from shardckpt.storage.location import Location
from shardckpt.text import log

PATIENCE_SECONDS = 0.5  # of a save, with its pruning


@dataclass
class RunHistory:
    is_lasting: bool = False  # beyond one call, so that there is somebody to wait for what that leaves running
    scanner: RememberingScanner = field(default_factory=RememberingScanner)
    output_scanner: OutputScanner = field(default_factory=OutputScanner)
    next_identities: dict[Location, Identity] = field(default_factory=dict)  # of each run that has a fallback
    warnings: set[str] = field(default_factory=set)
    accepted: set[str] = field(default_factory=set)  # what has turned in a checkpoint that was resumed from by name
    _tidying: threading.Thread | None = None

    def for_one_call(self) -> "RunHistory":
        """For folders that can be reached only during the call, and whose machines may have changed since the last."""
        return RunHistory(warnings=self.warnings, accepted=self.accepted)

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            log.warning("%s", message)

    def tidy_aside(self, tidy: Callable[[], None]) -> None:
        """Gives it a moment, and then lets it go on by itself. The end of the process waits for it."""
        self._tidying = threading.Thread(target=tidy, name="shardckpt-pruning", daemon=False)
        try:
            self._tidying.start()
        except RuntimeError:  # Python 3.12 starts no threads during exit
            return tidy()
        self._tidying.join(PATIENCE_SECONDS if threading.main_thread().is_alive() else None)

    def wait_for_tidying(self) -> None:
        """The scanners are for one thread at a time."""
        if (thread := self._tidying) and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
