"""The calls that differ between a GPU and the CPU that stands in for one."""

import torch

from bench.measure import Settings, Timings

_COPY_BYTES = 1 << 30


def pinned_copy_seconds(size: int, settings: Settings) -> float:
    """How long `size` bytes take at the bandwidth of one copy of up to 1 GiB into pinned memory."""
    source = torch.ones(min(size, _COPY_BYTES), dtype=torch.uint8, device=settings.device)
    pinned, timings = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda), Timings()
    pinned.copy_(source)
    for _ in range(max(settings.repeats, 5)):
        timings.time("copy", pinned.copy_, source, non_blocking=True)
    return timings["copy"] * size / source.nbytes


def wait_for_training_stream() -> None:
    """Leaves the other streams alone, since training does not wait for a background save's copies."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def reset_peak_memory() -> int:
    """Returns the bytes that are allocated now."""
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def peak_memory() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
