"""ZenFlow keeps matrices transposed, and with `overlap_step` it steps the masters in another process."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardckpt.errors import UsageError
from shardckpt.state.optimizers.masters import Master

_POLL_SECONDS = 0.005
_ACTIVITY = re.compile(r"^State:\s+(\w)|ctxt_switches:\s+(\d+)", re.MULTILINE)


def is_used(engine: Any) -> bool:
    return getattr(engine._config.zero_config, "zenflow", None) is not None  # a setting from 0.17 on


def overlaps_step(engine: Any) -> bool:
    return is_used(engine) and engine._config.zero_config.zenflow.overlap_step


def transposes(parameter: Any) -> bool:
    """Whether ZeRO-3 has partitioned the transpose of this parameter, so that `ds_shape` is reversed."""
    return getattr(getattr(parameter, "_z3_optimizer", None), "zenflow", False) and len(parameter.ds_shape) == 2


def wait_for_steps(wrapper: Any) -> None:
    """Returns once the other process has done every step that it was given, and so leaves the masters alone.

    Its signals cannot tell: DeepSpeed needs them itself, and does not count how many are due. But threads that are
    asleep at two readings, and were not switched in between, were all asleep at once. Then only we can wake them.
    """
    if not wrapper.process_optimizer_established:
        return
    processes = [wrapper.process]
    if not hasattr(wrapper, "zf_op"):  # before the native worker, each step asked a third process for its tensors
        processes.append(wrapper.shared_overlap_grad_map._manager._process)
    before = None
    while all(process.is_alive() for process in processes):
        now = {thread: activity for process in processes for thread, activity in _threads(process.pid).items()}
        if now == before and all(state == "S" for (state, _), *_ in now.values()):
            return
        before = now
        time.sleep(_POLL_SECONDS)
    raise UsageError(
        "ZenFlow's optimizer process has died, perhaps in the middle of a step, so this engine is of no more use. "
        "Start again from the last checkpoint."
    )


def _threads(pid: int) -> dict[str, list[tuple[str, str]]]:
    """By its id, each thread's state and its counts of context switches."""
    found = {}
    for folder in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            found[folder.name] = _ACTIVITY.findall((folder / "status").read_text())
    return found


def adopt_masters(wrapper: Any, masters: Iterable[Master]) -> None:
    """After a load into an engine with `overlap_step`."""
    wrapper.optimizer.state.clear()  # never stepped in this process, so later saves would repeat it
    if wrapper.process_optimizer_established:
        for master in masters:
            tensor: Any = master.tensor
            tensor.stale_param.copy_(tensor.detach())  # from which the next step sets the weights
