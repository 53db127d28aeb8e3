"""What background saves cost a training loop: the first call, the later ones, and the steps that run beside them."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import shardckpt
from bench.cuda import device, llama
from bench.measure import MIB, Settings, Timings, clear, table, target
from bench.states import State, size_of

STEPS_ALONE = 7


def _step(state: State) -> float:
    start = time.perf_counter()
    llama.take_step(state)
    device.wait_for_training_stream()
    return time.perf_counter() - start


def _steps_alone(state: State) -> list[float]:
    return [_step(state) for _ in range(STEPS_ALONE)]


def _idle_for(seconds: float) -> Future[None]:
    """Stands in for a save, to show what the method finds where nothing is lost."""
    future: Future[None] = Future()
    threading.Timer(seconds, future.set_result, [None]).start()
    return future


def _train_beside(save: Callable[[], Future[Any]], state: State, timings: Timings, name: str) -> None:
    """Trains until the save is committed. What that takes beyond as many steps before and after it is lost."""
    _steps_alone(state)  # a GPU that has just been idle runs at another speed
    before = _steps_alone(state)
    start = time.perf_counter()
    future = timings.time_on_host((name, "blocked"), save)
    _step(state)
    steps = 1
    while not future.done():
        _step(state)
        steps += 1
    took = time.perf_counter() - start
    alone = statistics.fmean(before + _steps_alone(state))
    timings.samples[name, "took"].append(took)
    timings.samples[name, "lost"].append(took - steps * alone)
    timings.samples["step"].append(alone)
    future.result()


def main(settings: Settings) -> None:
    assert settings.size
    state, timings, folder = llama.training_state(settings.device, settings.size), Timings(), settings.folder / "run"
    size = size_of(state)
    enough = 2 * size + 256 * MIB
    save = partial(shardckpt.save_async, state, folder, memory_budget=enough)
    saves = {
        "save_async": save,
        "overlap=True": partial(save, overlap=True),
        "device_budget=": partial(save, device_budget=enough),
        "no save, for as long": lambda: _idle_for(timings["device_budget=", "took"]),
    }
    _train_beside(save, state, timings, "first save_async")
    # They do not alternate: a snapshot in GPU memory frees the pinned one, which the next save would pin again.
    for name, repeated in saves.items():
        for _ in range(1 + settings.repeats):
            clear(folder)
            _train_beside(repeated, state, timings, name)
        del timings.samples[name, "blocked"][0], timings.samples[name, "lost"][0]  # the warm-up
    copy = device.pinned_copy_seconds(size, settings)
    rows = [(n, timings[n, "blocked"] * 1e3, timings[n, "lost"] * 1e3) for n in ("first save_async", *saves)]
    heading = f"{size / 1e9:.2f} GB beside a step of {timings['step'] * 1e3:.0f} ms"
    table((heading, "Blocked, ms", "Training loses, ms"), [("one pinned copy", copy * 1e3, None), *rows])
    for name in list(saves)[-2:]:
        losses = ", ".join(f"{seconds * 1e3:.0f}" for seconds in timings.samples[name, "lost"])
        print(f"Each loss ({name}): {losses} ms.")
    first, later = timings["first save_async", "blocked"], timings["save_async", "blocked"]
    target("first save_async's blocking / a later one's", first / later, at_most=4)
    target("time lost with device_budget= / one pinned copy", timings["device_budget=", "lost"] / copy, at_most=0.15)
