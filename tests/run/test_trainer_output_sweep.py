"""A kill or a power cut at each operation of deleting a Trainer's `checkpoint-N`."""

import pytest
import torch
from safetensors.torch import save as to_bytes
from support.disk import Disk

import shardckpt

WEIGHTS = {"w": torch.arange(30.0)}
SMALL_FILES = {"trainer_state.json": b"{}", "config.json": b"{}"}
STOCK_FILES = SMALL_FILES | dict.fromkeys(("model.safetensors", "ema/model.safetensors"), to_bytes(WEIGHTS))


def output_of(is_stock):
    disk = Disk()
    for step in (2,) if is_stock else (1, 2):
        shardckpt.save(WEIGHTS, disk / f"out/checkpoint-{step}", step=step)
    for name, data in (STOCK_FILES if is_stock else SMALL_FILES).items():
        (file := disk / f"out/checkpoint-1/{name}").parent.make_folders()
        file.write(data)
        file.parent.sync()
    return disk


def check(disk):
    """Returns the status of the checkpoint that was being deleted, if it is still listed."""
    output = disk / "out"
    status = next((each.status for each in shardckpt.checkpoints(output) if each.step == 1), None)
    if status == "stock":  # which `verify` reads only from a real disk
        for name, data in STOCK_FILES.items():
            assert (file := output / f"checkpoint-1/{name}").stat() and file.read(len(data)) == data
    else:
        assert status != "damaged" and shardckpt.verify(output).ok
    shardckpt.prune(output, keep=1)
    assert set(output.names()) == {"checkpoint-2"}
    return status


def sweep(is_stock, ignored_sync=None):
    """Returns the statuses that were seen, and the syncs that the deletion makes."""
    disk = output_of(is_stock)
    disk.syncs, disk.ignored_sync = set(), ignored_sync
    images = disk.after_crashes_in(lambda disk: shardckpt.prune(disk / "out", keep=1))
    return set(map(check, images)), disk.syncs


@pytest.mark.parametrize("is_stock, whole", [(True, "stock"), (False, "committed")])
def test_a_deletion_that_is_cut_short_leaves_no_damage_and_the_next_ends_it(is_stock, whole):
    assert sweep(is_stock)[0] == {whole, "incomplete", None}


def test_each_of_its_syncs_is_needed():
    _, syncs = sweep(is_stock=True)
    assert len(syncs) == 3
    for sync in syncs:
        with pytest.raises(AssertionError):
            sweep(is_stock=True, ignored_sync=sync)
