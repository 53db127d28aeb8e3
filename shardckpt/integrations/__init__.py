"""Adapters for trainers. Each imports its own library, and this file imports none.

`transformers` is a drop-in Trainer. `dcp` is a storage for torch.distributed.checkpoint, and `torchtitan` and
`megatron` build on it. For Lightning there is a plugin, `lightning`, and for the strategies that bypass a plugin,
`lightning_strategies`. Both write as `lightning_folders` says and read through `lightning_loading`, and
`lightning_checks` refuses a logger that would upload nothing.

With each trainer, the checkpoints that it wrote itself still load, so a run can switch midway.
"""
