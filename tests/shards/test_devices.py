"""The CUDA path, on a test device whose copies complete as late as the rules allow. test_cuda.py has the twins."""

import shutil
import threading
from contextlib import suppress

import pytest
import torch
from support.callbacks import Gate
from support.late_gpu import late_gpu
from support.subclasses import wrapped
from support.trees import assert_same, blank, frozen, mixed, tensors
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardckpt
from shardckpt.gpu import uploads
from shardckpt.gpu.workspace import GpuWorkspace
from shardckpt.host.buffers import Buffer
from shardckpt.saving.commit.transaction import Transaction
from shardckpt.shards.reading import ranges
from shardckpt.shards.writing import downloads


@pytest.fixture
def gpu(monkeypatch, small_shards):
    with late_gpu(monkeypatch) as device:
        yield device


def saved_by(options, state, run):
    if options is None:
        return shardckpt.save(state, run)
    return shardckpt.save_async(state, run, **options)


def sent_to_host(gpu):
    sizes = [transfer.size for transfer in gpu.transfers if transfer.to_host]
    gpu.transfers.clear()
    return sizes


SAVES = [
    None,
    {},
    {"memory_budget": 300_000},
    {"overlap": True},
    {"compress": True},
    {"device_budget": 1 << 30},
    {"device_budget": 500_000, "memory_budget": 500_000},
]


@pytest.mark.parametrize("options", SAVES, ids=str)
def test_a_save_sees_queued_work_and_hashes_only_finished_copies(run, gpu, options):
    expected = tensors(0, count=12)
    state = blank(expected)
    for name in state:
        gpu.train(lambda name=name: state[name].copy_(expected[name]))
    saved_by(options, state, run)
    for tensor in state.values():
        tensor.zero_()  # at once, as if on another stream
    shardckpt.wait()
    assert gpu.pinned and all(transfer.is_pinned for transfer in gpu.transfers)
    assert_same(shardckpt.read(run), expected)


@pytest.mark.parametrize("compress", [False, True])
def test_a_load_follows_queued_work_and_reuses_no_buffer_early(run, gpu, compress):
    expected = tensors(0, count=30)
    shardckpt.save(expected, run, compress=compress)
    target = blank(expected)
    for tensor in target.values():
        gpu.train(lambda tensor=tensor: tensor.fill_(7))
    shardckpt.load(target, run)
    assert gpu.training.done == len(gpu.training.queue)
    assert_same(target, expected)


def test_strided_and_converting_copies_go_in_small_slabs(run, gpu, monkeypatch):
    monkeypatch.setattr(uploads, "SLAB_BYTES", 10_000)
    saved = {"t": torch.randn(300, 400).T}
    shardckpt.save(saved, run)
    target = {"t": torch.zeros(400, 300, dtype=torch.float64)}
    shardckpt.load(target, run)
    assert torch.equal(target["t"], saved["t"].double())
    assert 0 < max(transfer.size for transfer in gpu.transfers if transfer.needs_a_temporary) <= 10_000


def test_pieces_that_span_windows_arrive_whole(run, gpu, monkeypatch):
    monkeypatch.setattr(ranges, "READ_BYTES", 64 << 10)
    saved = {"t": torch.randn(7, 91, 101), "u": torch.randn(3)}
    shardckpt.save(saved, run)
    assert_same(shardckpt.read(run), saved)
    # These cannot be filled as plain bytes.
    for target in (torch.zeros(101, 91, 7).permute(2, 1, 0), torch.zeros(7, 91, 101, dtype=torch.float64)):
        shardckpt.load({"t": target, "u": torch.zeros(3)}, run)
        assert_same(target, saved["t"].to(target.dtype))


@pytest.mark.parametrize("options", [None, {}, {"device_budget": 1 << 30}], ids=str)
def test_a_shard_of_any_tensors_leaves_in_one_transfer(run, gpu, options):
    saved_by(options, state := mixed(), run)
    shardckpt.wait()
    assert len(sent_to_host(gpu)) == 1
    assert_same(shardckpt.read(run), state)


def test_any_tensors_are_loaded_bit_for_bit_across_windows(run, gpu, monkeypatch):
    monkeypatch.setattr(ranges, "READ_BYTES", 64 << 10)
    shardckpt.save(saved := mixed(0), run)
    shardckpt.load(target := mixed(1), run)
    assert_same(target, saved)


@pytest.mark.parametrize("options", [None, {"overlap": True}, {"device_budget": 1 << 30}], ids=str)
def test_a_gpu_without_spare_memory_still_saves(run, gpu, options):
    gpu.free_bytes = 0
    state = {**mixed(), "model": nn.Linear(3, 3)}
    expected = {**state, "model": frozen(state["model"])}
    saved_by(options, state, run)
    state["model"].weight.data.zero_()
    shardckpt.wait()
    assert_same(shardckpt.read(run), expected)


@pytest.mark.parametrize("free_bytes", [0, 1 << 40])
@pytest.mark.parametrize("options", SAVES, ids=str)
def test_wrappers_are_saved_as_their_values(run, gpu, options, free_bytes):
    gpu.free_bytes = free_bytes
    saved_by(options, model := wrapped(values := torch.randn(30, 40)), run)
    assert_same(shardckpt.read(run)["model"], dict.fromkeys(model.state_dict(), values), exact_types=False)


def test_device_budget_sets_shards_aside_and_frees_each_once_it_is_stored(run, gpu, monkeypatch):
    rooms, gate, write = [], Gate(), Transaction.run

    def gather(layout, data, room, places):
        rooms.append(StorageWeakRef(room.untyped_storage()))
        return downloads.gather(layout, data, room, places)

    monkeypatch.setattr("shardckpt.shards.writing.gpu_shards.gather", gather)
    monkeypatch.setattr(Transaction, "run", lambda *given, **more: gate() or write(*given, **more))
    for count, budget in ((6, 820_000), (4, 1 << 30)):
        gate.opened.clear()
        future = shardckpt.save_async(state := tensors(0, count), run, device_budget=budget)
        sent = sent_to_host(gpu)
        for tensor in state.values():
            tensor.zero_()  # at once, as if on another stream
        gate.opened.set()
        future.result()
        assert len(sent) == count - 4 and len(sent_to_host(gpu)) == 4 and all(room.expired() for room in rooms)
        assert_same(shardckpt.read(run), tensors(0, count))
        gpu.transfers.clear()


@pytest.mark.parametrize("options", [None, {}], ids=str)
def test_a_refused_pin_warns_once_and_the_save_goes_on(run, gpu, options, caplog):
    gpu.refuses_pins = True
    for _ in range(2):
        saved_by(options, tensors(0, count=8), run)
        shardckpt.load(target := blank(tensors(0, count=8)), run)
        assert_same(target, tensors(0, count=8))
    assert caplog.text.count("refused to pin") == 1 and not gpu.pinned


def stepped(capturable=False):
    """A model, and a step that the training stream carries out."""
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters(), capturable=capturable)
    return {"model": model, "optimizer": optimizer}, lambda: [p.data.mul_(0.999) for p in model.parameters()]


def test_with_overlap_the_stream_waits_before_the_step_and_the_cpu_does_not(run, gpu):
    state, step = stepped()
    expected, gpu.is_slow = frozen(state["model"]), True
    future = shardckpt.save_async(state, run, overlap=True)
    state["optimizer"].step()
    assert not sent_to_host(gpu)
    gpu.train(step)
    gpu.training.run()
    gpu.is_slow = False
    assert_same(shardckpt.read(future.result().path)["model"], expected)


@pytest.mark.parametrize("budget", [None, 0])
def test_overlap_beside_graph_replays(run, gpu, budget):
    state, replay = stepped(capturable=True)
    expected, gpu.is_slow = frozen(state["model"]), budget is None
    future = shardckpt.save_async(state, run, overlap=True, memory_budget=budget)
    gpu.train(replay)
    gpu.training.run()
    gpu.is_slow = False
    assert_same(shardckpt.read(future.result().path)["model"], expected)


EARLY_WRITES = {
    "a moving average": lambda weight: weight.mul_(0.999),
    "a negation": lambda weight: weight.neg_(),
    "a permuted permutation": lambda weight: weight.copy_(weight[[1, 0, *range(2, 200)]]),
    "one bit": lambda weight: weight.view(torch.int32)[-1, -1].bitwise_xor_(1),
}


@pytest.mark.parametrize("budget", [None, 0])
@pytest.mark.parametrize("write", EARLY_WRITES)
def test_overlap_beside_writes_through_data(run, gpu, write, budget):
    model = stepped()[0]["model"]
    weight = model[2].weight.data.copy_(torch.eye(200))
    gpu.is_slow = True
    future = shardckpt.save_async(model, run, overlap=True, memory_budget=budget)
    gpu.train(lambda: EARLY_WRITES[write](weight))
    gpu.training.run()
    gpu.is_slow = False
    with pytest.raises(shardckpt.UsageError, match=r"model\.2\.weight.* changed"):
        future.result()
    assert not list(run.rglob("manifest"))


def test_overlap_beside_a_write_inside_a_wrapper(run, gpu):
    model, gpu.is_slow = wrapped(torch.ones(30, 40)), True
    future = shardckpt.save_async(model, run, overlap=True)
    gpu.train(model["scaled"].inner.data[-1].zero_)
    gpu.training.run()
    gpu.is_slow = False
    with pytest.raises(shardckpt.UsageError, match="changed"):
        future.result()
    assert not list(run.rglob("manifest"))


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0}, {"device_budget": 1 << 30}], ids=str)
def test_a_capture_during_a_background_save(run, gpu, options):
    state, _ = stepped()
    expected, gpu.is_slow = frozen(state["model"]), "device_budget" not in options
    future = shardckpt.save_async(state, run, overlap=True, progress=(gate := Gate()), **options)
    with gpu.capture():
        gate.opened.set()
        threading.Timer(0.05, setattr, (gpu, "is_slow", False)).start()
        state["optimizer"].step()
        future.result()
    assert_same(shardckpt.read(run)["model"], expected)


def test_the_test_device_refuses_an_unprepared_thread_during_a_capture(gpu):
    def call():
        with suppress(AssertionError):
            gpu.device("cpu")

    with pytest.raises(AssertionError), gpu.capture():
        (thread := threading.Thread(target=call)).start()
        thread.join()


def with_a_frozen_base():
    base = nn.Sequential(*(nn.Linear(200, 200, bias=False) for _ in range(5))).requires_grad_(False)
    base[2].weight.copy_(torch.eye(200))
    return nn.Sequential(base, nn.Linear(4, 4, bias=False))


@pytest.mark.parametrize("options", SAVES, ids=str)
def test_a_frozen_shard_is_transferred_only_once_it_has_changed(run, gpu, options):
    model = with_a_frozen_base()
    for change, shards in [(None, 5), (None, 0), *((write, 1) for write in EARLY_WRITES.values()), (None, 0)]:
        if change:
            gpu.train(lambda change=change: change(model[0][2].weight.data))
        saved_by(options, model, run)
        shardckpt.wait()
        assert sorted(sent_to_host(gpu)) == [64] + [160_000] * shards
        gpu.training.run()
        assert_same(shardckpt.read(run)["model"], frozen(model))


@pytest.mark.parametrize("options", [{"verify": True}, {"reuse": False}], ids=str)
def test_verify_and_no_reuse_bypass_the_fingerprints(run, gpu, options):
    shardckpt.save(model := with_a_frozen_base(), run)
    sent_to_host(gpu)
    shardckpt.save(model, run, **options)
    assert len(sent_to_host(gpu)) == 6


@pytest.mark.parametrize("then", ["the old files go", "the weights change"])
def test_a_frozen_shard_that_cannot_be_linked_after_all(run, tmp_path, gpu, then, one_writer):
    shardckpt.save(model := with_a_frozen_base(), run)
    expected = frozen(model)
    if then == "the old files go":
        shutil.rmtree(run)
    future = shardckpt.save_async(model, tmp_path / "other", progress=(gate := Gate()))
    if then == "the weights change":
        model[0][2].weight.zero_()
    gate.opened.set()
    assert_same(shardckpt.read(future.result().path)["model"], expected)


@pytest.mark.parametrize("files_go", [False, True])
def test_frozen_weights_may_be_cast_once_save_async_has_returned(run, tmp_path, gpu, files_go, monkeypatch):
    shardckpt.save(model := with_a_frozen_base(), run)
    expected, gate, write = frozen(model), Gate(), Transaction.run
    monkeypatch.setattr(Transaction, "run", lambda *given, **more: gate() or write(*given, **more))
    if files_go:
        shutil.rmtree(run)
    future = shardckpt.save_async(model, tmp_path / "other")
    if files_go:
        model[0][2].weight.zero_()
    model.half()
    gate.opened.set()
    assert_same(shardckpt.read(future.result().path)["model"], expected)


def test_a_failed_save_frees_what_it_set_aside(run, gpu, monkeypatch):
    rooms = []

    def gather(layout, data, room, places):
        rooms.append(StorageWeakRef(room.untyped_storage()))
        return downloads.gather(layout, data, room, places)

    monkeypatch.setattr("shardckpt.shards.writing.gpu_shards.gather", gather)
    monkeypatch.setattr(Transaction, "run", lambda *_, **__: 1 / 0)
    future = shardckpt.save_async(tensors(0, count=3), run, device_budget=1 << 30)
    assert isinstance(future.exception(), ZeroDivisionError)
    assert rooms and all(room.expired() for room in rooms)


def test_a_buffer_that_is_dropped_is_unpinned(gpu):
    GpuWorkspace(torch.device("cpu")).pin(Buffer(4096))
    assert len(gpu.pinned) == 1
    gpu.buffers.clear()
    assert not gpu.pinned


def test_a_failed_save_leaves_no_copy_in_flight(run, gpu, monkeypatch, one_writer):
    stage, calls = downloads.Download.stage, iter((True, True, False))
    monkeypatch.setattr(downloads.Download, "stage", lambda *given: stage(*given) if next(calls) else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        shardckpt.save_async(tensors(0, count=6), run).result()
    gpu.assert_idle()


def test_removing_any_one_wait_fails_a_test(tmp_path, monkeypatch, small_shards):
    scenarios = [
        lambda run, gpu, _: test_a_save_sees_queued_work_and_hashes_only_finished_copies(run, gpu, {}),
        test_device_budget_sets_shards_aside_and_frees_each_once_it_is_stored,
        lambda run, gpu, _: test_a_load_follows_queued_work_and_reuses_no_buffer_early(run, gpu, False),
        lambda run, gpu, _: test_with_overlap_the_stream_waits_before_the_step_and_the_cpu_does_not(run, gpu),
        lambda run, gpu, _: test_a_frozen_shard_is_transferred_only_once_it_has_changed(run, gpu, None),
        lambda run, gpu, patch: test_a_failed_save_leaves_no_copy_in_flight(run, gpu, patch, None),
    ]
    monkeypatch.setattr("shardckpt.host.machine.threads", lambda in_background=False: 1)

    def waits_of(number, ignored=None):
        """Those that the scenario makes, or None if it fails."""
        try:
            with late_gpu(monkeypatch) as gpu, monkeypatch.context() as patch:
                gpu.ignored_wait = ignored
                scenarios[number](tmp_path / f"{number} without {ignored}", gpu, patch)
        except (AssertionError, shardckpt.UsageError):
            return None
        return gpu.waits

    used = [waits_of(number) for number in range(len(scenarios))]
    waits = set().union(*used)
    assert len(waits) == 9
    for wait in waits:
        assert any(waits_of(number, wait) is None for number, own in enumerate(used) if wait in own), wait
