"""The frameworks that a session knows."""

from shardckpt.frameworks.accelerate.framework import Accelerate
from shardckpt.frameworks.ddp import Ddp
from shardckpt.frameworks.deepspeed.framework import DeepSpeed
from shardckpt.frameworks.dtensor.framework import DTensors
from shardckpt.frameworks.fsdp1 import Fsdp1
from shardckpt.frameworks.fsdp2 import Fsdp2
from shardckpt.frameworks.huggingface.framework import HuggingFace
from shardckpt.frameworks.omegaconf import OmegaConf
from shardckpt.frameworks.own_loader import OwnLoader
from shardckpt.frameworks.torchao.low_bit import LowBitOptimizers
from shardckpt.frameworks.torchdata import TorchData
from shardckpt.frameworks.zero_redundancy import ZeroRedundancy
from shardckpt.state.framework import Frameworks


def built_in() -> Frameworks:
    return Frameworks(
        Accelerate(),  # first, since it may hold an engine, and wraps the others' optimizers
        Ddp(),
        DTensors(),
        DeepSpeed(),
        Fsdp1(),
        Fsdp2(),
        HuggingFace(),
        LowBitOptimizers(),
        OmegaConf(),
        OwnLoader(),
        TorchData(),
        ZeroRedundancy(),
    )
