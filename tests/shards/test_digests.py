"""The digests by which ranks compare their copies."""

import pytest
import torch
from support.late_gpu import late_gpu
from support.trees import mixed

from shardckpt.shards.writing import digests
from shardckpt.state.tensors.kinds import TensorKinds


def digests_of(tensors, session):
    held = [TensorKinds(()).hold(tensor, ()) for tensor in tensors]
    return digests.TensorDigests(session.workspace).of(held, ())


def assert_digests_see_every_element(session, device="cpu"):
    tensors = [tensor for tensor in mixed(0, device).values() if tensor.numel()]
    tensors.append(torch.randn(300, 70, device=device))
    found = digests_of(tensors, session)
    copies = [tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format) for tensor in tensors]
    assert digests_of(copies[::-1], session) == found[::-1]
    for copy in copies:
        copy.view(-1).view(torch.uint8)[-1] ^= 1
    assert not set(digests_of(copies, session)) & set(found)
    return found


def test_a_digest_depends_on_every_element_and_on_no_stride_or_neighbour(session, monkeypatch):
    monkeypatch.setattr(digests, "_BATCH_BYTES", 64 << 10)
    assert_digests_see_every_element(session)


def test_so_it_does_on_a_gpu_with_or_without_memory_to_spare(session, monkeypatch):
    monkeypatch.setattr(digests, "_BATCH_BYTES", 64 << 10)
    found = []
    for free_bytes in (1 << 30, 0):
        with late_gpu(monkeypatch) as gpu:
            gpu.free_bytes = free_bytes
            torch.manual_seed(0)
            found.append(assert_digests_see_every_element(session))
    assert found[0] == found[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("batch_bytes", [64 << 10, digests._BATCH_BYTES])
def test_and_on_a_real_one(session, monkeypatch, batch_bytes):
    monkeypatch.setattr(digests, "_BATCH_BYTES", batch_bytes)
    assert_digests_see_every_element(session, "cuda")
