"""Every call to CUDA. The tests put a strict imitation in the place of `runtime`, `driver` and `launch`."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

Stream = Any
Event = Any
DEVICE_TYPE = "cuda"
runtime: Any = torch.cuda
_RELAXED_CAPTURE_MODE = 2
_PORTABLE = 1


@cache
def driver() -> Any:
    """None on ROCm. Unlike the runtime's errors, the driver's leave nothing behind for the user's next kernel."""
    if torch.version.hip:
        return None
    file = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    library, holding_the_gil = ctypes.CDLL(file), ctypes.PyDLL(file)
    # These only set up the calling thread, which takes far less time than getting the GIL back from many others.
    for name in ("cuThreadExchangeStreamCaptureMode", "cuCtxGetCurrent", "cuCtxSetCurrent"):
        setattr(library, name, getattr(holding_the_gil, name))
    return library


def launch(work: Callable[[], object]) -> None:
    """Runs torch calls that only queue work on the current stream, and that write into existing tensors."""
    with torch.inference_mode():  # the one mode in which every kind of tensor may be written
        work()


def copy_each(to: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(to, sources, non_blocking=True)


def drives(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE


class Gpu:
    """Make it on the thread that called the library."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams: dict[object, Stream] = {}
        self._context = ctypes.c_void_p()
        with runtime.device(device):
            self.record()  # any call makes the device's context this thread's current one
            if driver():
                driver().cuCtxGetCurrent(ctypes.byref(self._context))

    @contextmanager
    def working(self, stream_name: object = None) -> Iterator[None]:
        """Every call from one of our threads is made in here, so that it breaks no graph capture of another thread.

        With a name, work goes to our stream of that name, and otherwise to the thread's current one. Give none on the
        caller's thread: Ctrl-C could leave it on our stream, and its next save would not follow its training.
        """
        with ExitStack() as stack:
            if driver():
                mode, context = ctypes.c_int(_RELAXED_CAPTURE_MODE), ctypes.c_void_p()
                driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
                if not threading.current_thread().name.startswith("shardckpt"):  # the caller's is left as it was
                    stack.callback(driver().cuThreadExchangeStreamCaptureMode, ctypes.byref(mode))
                    driver().cuCtxGetCurrent(ctypes.byref(context))
                    stack.callback(driver().cuCtxSetCurrent, context)
                driver().cuCtxSetCurrent(self._context)
            stack.enter_context(runtime.device(self.device))
            if stream_name is not None:
                stack.enter_context(runtime.stream(self._stream(stream_name)))
            yield

    def _stream(self, name: object) -> Stream:
        if name is None:
            return runtime.current_stream(self.device)
        if name not in self._streams:
            # torch hands out each priority's 32 streams in turn, so a usual one may be capturing for the user.
            self._streams.setdefault(name, runtime.Stream(self.device, priority=-1))
        return self._streams[name]

    def record(self, stream_name: object = None) -> Event:
        """An event that follows all that is queued on our stream of that name, or else on the current one."""
        event = runtime.Event(blocking=True)  # a thread that waits for it sleeps, and does not spin
        event.record(self._stream(stream_name))
        return event

    def queue_wait(self, event: Event, stream_name: object = None) -> None:
        """Our stream of that name, or else the current one, waits for the event. The CPU does not."""
        self._stream(stream_name).wait_event(event)

    def wait(self, event: Event) -> None:
        with self.working():
            event.synchronize()

    def is_capturing(self) -> bool:
        return runtime.is_current_stream_capturing()

    def allocate(self, size: int) -> torch.Tensor | None:
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        except torch.cuda.OutOfMemoryError:
            return None

    def pin(self, address: int, size: int) -> int:
        """0, or the error. Unlike pin_memory=True, this pins the exact size, and keeps the alignment for O_DIRECT."""
        with self.working():
            if driver():
                return driver().cuMemHostRegister_v2(ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE)
            return int(runtime.cudart().cudaHostRegister(address, size, _PORTABLE))

    def unpin(self, address: int) -> None:
        with self.working():
            if driver():
                driver().cuMemHostUnregister(ctypes.c_void_p(address))
            else:
                runtime.cudart().cudaHostUnregister(address)


def generator_states() -> tuple[list[torch.Tensor], int | None]:
    """Each GPU's, and which GPU is the current one. An idle CUDA is not asked, since that would start it."""
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return states, torch.cuda.current_device() if states else None


def set_generator_states(states: list[torch.Tensor], was_current: int) -> None:
    if states and torch.cuda.is_available():
        # This starts CUDA. Until then torch would only queue the states, and a queued manual_seed would run last.
        current = torch.cuda.current_device()
        for device, state in enumerate(states[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state, device)
        torch.cuda.set_rng_state(states[was_current], current)
