import pytest
import torch
from support.files import flip, shards
from support.ranks import in_new_process
from support.trees import assert_same

import shardckpt
from shardckpt.format import planes


def weights(dtype=torch.float32):
    return {"w": (torch.randn(600, 1000, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)}


@pytest.mark.parametrize("dtype, ratio", [(torch.bfloat16, 0.70), (torch.float32, 0.86)])
def test_weights_shrink_without_loss(run, dtype, ratio):
    assert shardckpt.save(weights(dtype), run, compress=True).bytes_written < ratio * weights(dtype)["w"].nbytes
    assert_same(shardckpt.read(run), weights(dtype))


def test_noise_does_not_grow_and_zeros_vanish(tmp_path):
    noise, zeros = torch.randint(256, (2_000_000,), dtype=torch.uint8), torch.zeros(500_000)
    for tensor, most in ((noise, 2_030_000), (zeros, 30_000)):
        assert shardckpt.save({"t": tensor}, tmp_path / str(most), compress=True).bytes_written < most
        assert_same(shardckpt.read(tmp_path / str(most))["t"], tensor)


def test_a_range_is_read_and_checked_without_the_rest(run):
    flip(shards(shardckpt.save(weights(), run, compress=True).path)[0])
    top = shardckpt.sharded(torch.zeros(100, 1000), shape=(600, 1000), offset=(50, 0))
    shardckpt.load({"w": top}, run)
    assert torch.equal(top, weights()["w"][50:150])
    assert shardckpt.verify(run).findings[0].tensors == ("w",)


def save_without_a_compressor(run):
    planes.compress = None
    return shardckpt.save(weights(), run, compress=True)


def test_an_unchanged_shard_is_not_compressed_again_even_by_a_new_process(run):
    first = shardckpt.save(weights(), run, compress=True)
    assert in_new_process(save_without_a_compressor, run).bytes_reused == shards(first.path)[0].stat().st_size
