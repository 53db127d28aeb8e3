"""Imported once by the process that test ranks are forked from, so that each starts in milliseconds."""

import os

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")

import logging
from contextlib import suppress

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

import shardckpt

shardckpt.save, shardckpt.load, shardckpt.convert  # noqa: B018

with suppress(ImportError):
    import deepspeed

    # Otherwise DeepSpeed compiles its shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # CPUs without fp16 matrix units are refused, though torch computes fp16 on them well enough for a test.
    accelerator = deepspeed.accelerator.get_accelerator()
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]

    if deepspeed.__version__.startswith("0.15."):
        # Its stage 3 waits only for the last of several gathers. NCCL finishes them in order, and gloo does not.
        start_gather = deepspeed.comm.all_gather_into_tensor

        def gather_in_order(*args, **kwargs):
            if handle := start_gather(*args, **kwargs):
                handle.wait()
            return handle

        deepspeed.comm.all_gather_into_tensor = gather_in_order

with suppress(ImportError):
    import peft  # noqa: F401
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401
