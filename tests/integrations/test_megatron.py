"""A real Megatron GPT. The right answer is what Megatron's own strategies give."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from support.files import flip, shards
from support.ranks import on_ranks
from support.runs import steps
from support.trees import assert_same
from torch.distributed.checkpoint import CheckpointException

import shardckpt

# Only the ranks import Megatron, which patches torch and takes long.
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")]


def sharded_state(seed, vocabulary, ranks=(0, 1)):
    from megatron.core.dist_checkpointing.mapping import ShardedObject
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.parallel_state import get_tensor_model_parallel_world_size
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        gated_linear_unit=True,
        tensor_model_parallel_size=get_tensor_model_parallel_world_size(),
        use_cpu_initialization=True,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=vocabulary, max_sequence_length=8)
    generators = {at: ShardedObject("rng", {"state": torch.tensor([seed, at])}, (2,), (at,)) for at in ranks}
    return {"model": model.sharded_state_dict(), "rng": generators}


def save_and_load(folder):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.dist_checkpointing.strategies import fully_parallel
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    from shardckpt.integrations.megatron import LoadStrategy, SaveStrategy

    # Megatron's own writer waits for a GPU, and keeps a flag on one.
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    ours = SaveStrategy()
    spread = fully_parallel.FullyParallelSaveStrategyWrapper(SaveStrategy())
    stock = TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=1)
    for name, strategy in {"stock": stock, "iter_0000003": ours, "iter_0000004": ours, "spread": spread}.items():
        (folder / name).mkdir(exist_ok=True)
        state = {**sharded_state(0, 32, [dist.get_rank()]), "iteration": 3}
        dist_checkpointing.save(state, str(folder / name), sharded_strategy=strategy)

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=1)

    def load(name, strategy=None, **options):
        state, path = sharded_state(1, 40), str(folder / name)  # a vocabulary with more padding
        return dist_checkpointing.load(state, path, strategy, validate_access_integrity=False, **options)

    expected, path = load("stock"), str(folder / "iter_0000003")
    for name, strategy in (("iter_0000003", LoadStrategy()), ("spread", None), ("stock", LoadStrategy())):
        assert_same(load(name, strategy, strict="raise_unexpected"), expected)
    assert dist_checkpointing.load_common_state_dict(path)["iteration"] == 3
    assert serialization.load_sharded_metadata(path) == serialization.load_sharded_metadata(str(folder / "stock"))
    with pytest.raises(shardckpt.UnsupportedError, match="never changed"):
        serialization.remove_sharded_tensors(path, "decoder")
    with pytest.raises(shardckpt.UsageError, match="keep="):
        SaveStrategy(save_options={"keep": 2})
    dist.barrier()
    if not dist.get_rank():
        flip(shards(next((folder / "spread").glob("save-*")))[0])
    dist.barrier()
    with pytest.raises(CheckpointException, match="is corrupt"):
        load("spread")

    shardckpt.copy(path, folder / "copied")
    assert_same(load("copied"), expected)
    dist.barrier()
    if not dist.get_rank():
        torch.save({"iteration": 4}, folder / "copied/common.pt")
    dist.barrier()
    assert not shardckpt.verify(folder / "copied").ok
    with pytest.raises(shardckpt.DamagedError, match="common.pt has changed"):
        load("copied")


def test_reshards_as_megatron_does(tmp_path):
    on_ranks(2, save_and_load, tmp_path)
    assert steps(tmp_path / "iter_0000003") == [3] and shardckpt.verify(tmp_path / "iter_0000003").ok
    assert shards(tmp_path / "iter_0000004/step-00000004")[0].stat().st_nlink == 2
    assert_same(shardckpt.read(tmp_path / "iter_0000003")["rng/shard_1_2"], [{"state": torch.tensor([0, 1])}])
