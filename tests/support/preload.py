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

Gloo = torch.distributed.ProcessGroupGloo
start_gloo = Gloo.__init__


def start_gloo_with_one_thread(self, store, rank, size, timeout, **_):
    """In torch 2.13, its two threads write the last collective's name to one string without a lock.

    With a long name, such as that of full_tensor()'s gather, this corrupts the heap now and then.
    One thread also finishes collectives in order, as NCCL does. DeepSpeed 0.15's stage 3 relies on that.
    """
    options = Gloo._Options()
    options._devices, options._threads, options._timeout = [Gloo.create_device(interface="lo")], 1, timeout
    start_gloo(self, store, rank, size, options)


Gloo.__init__ = start_gloo_with_one_thread

with suppress(ImportError):
    import deepspeed

    # Otherwise DeepSpeed compiles its shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # CPUs without fp16 matrix units are refused, though torch computes fp16 on them well enough for a test.
    accelerator = deepspeed.accelerator.get_accelerator()
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]

with suppress(ImportError):
    import peft  # noqa: F401
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401
