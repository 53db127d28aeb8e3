"""The ordering of the CUDA path, on a test device whose copies complete as late as the rules allow."""

import threading

import pytest
import torch
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.stream import devices


class LateDevice(devices.Cuda):
    """Passes the CPU off as a GPU. Nothing that is queued on a stream runs until something waits for it."""

    def __init__(self):
        self.training_stream, self.side_stream, self.pinned, self.largest_staged = [], [], [], 0
        self.lock = threading.Lock()

    def drives(self, device):
        return True

    def follow_current_stream(self, device):
        assert threading.current_thread() is threading.main_thread()  # each thread has its own current stream
        self.side_stream += self.training_stream
        self.training_stream = []

    def pin(self, buffer, device):
        span = range(buffer.address, buffer.address + len(buffer.view))
        assert span not in self.pinned
        self.pinned.append(span)
        buffer.unpin = lambda: self.pinned.remove(span)

    def enqueue(self, to, source, device):
        assert any(side.data_ptr() in span for side in (to, source) for span in self.pinned)
        if to.dtype != source.dtype or not (to.is_contiguous() and source.is_contiguous()):
            self.largest_staged = max(self.largest_staged, to.nbytes, source.nbytes)
        with self.lock:
            self.side_stream.append(lambda: to.copy_(source))

    def wait(self, device):
        with self.lock, torch.inference_mode():
            while self.side_stream:
                self.side_stream.pop(0)()


@pytest.fixture
def device(monkeypatch, small_shards):
    shardckpt.release_buffers()
    monkeypatch.setattr(devices, "backend", LateDevice())
    yield devices.backend
    shardckpt.release_buffers()
    assert devices.backend.pinned == [] and devices.backend.side_stream == []


@pytest.mark.parametrize(
    "options", [None, {}, {"memory_budget": 300_000}, {"overlap": True}, {"compress": True}], ids=str
)
def test_a_save_sees_queued_work_and_hashes_only_finished_copies(run, device, options):
    expected = tensors(0, count=12)
    state = blank(expected)
    device.training_stream += [lambda name=name: state[name].copy_(expected[name]) for name in state]
    if options is None:
        shardckpt.save(state, run)
    else:
        shardckpt.save_async(state, run, **options)
    for tensor in state.values():
        tensor.zero_()
    shardckpt.wait()
    assert device.pinned
    assert_same(shardckpt.read(run), expected)


@pytest.mark.parametrize("compress", [False, True])
def test_a_load_follows_queued_work_and_reuses_no_buffer_early(run, device, compress):
    expected = tensors(0, count=30)
    shardckpt.save(expected, run, compress=compress)
    target = blank(expected)
    device.training_stream += [lambda tensor=tensor: tensor.fill_(7) for tensor in target.values()]
    shardckpt.load(target, run)
    assert device.training_stream == []
    assert_same(target, expected)


def test_strided_and_converting_copies_go_in_small_slabs(run, device, monkeypatch):
    monkeypatch.setattr(devices, "SLAB_BYTES", 10_000)
    saved = {"t": torch.randn(300, 400).T}
    shardckpt.save(saved, run)
    target = {"t": torch.zeros(400, 300, dtype=torch.float64)}
    shardckpt.load(target, run)
    assert torch.equal(target["t"], saved["t"].double()) and 0 < device.largest_staged <= 10_000
