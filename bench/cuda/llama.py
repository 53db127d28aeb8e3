"""Llama's shapes at any size. The width shrinks, so that the number of tensors stays the same."""

import torch
from torch import nn
from torch.nn import functional

from bench.states import State, with_adamw

_HEADS = 16


class _Block(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        hidden = width * 11 // 4
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False, dtype=dtype) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False, dtype=dtype) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False, dtype=dtype)
        self.norm1, self.norm2 = (nn.RMSNorm(width, dtype=dtype) for _ in range(2))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(hidden)
        q, k, v = (layer(normed).unflatten(-1, (_HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        hidden = hidden + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.norm2(hidden)
        return hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, layers: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        vocabulary = min(32000, 16 * width)
        self.tokens = nn.Embedding(vocabulary, width, dtype=dtype)
        self.blocks = nn.Sequential(*(_Block(width, dtype) for _ in range(layers)))
        self.head = nn.Linear(width, vocabulary, bias=False, dtype=dtype)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.tokens(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def _width(at_14_gb: int, size: float) -> int:
    """A multiple of 128 where the size allows, since the GPU's fast kernels need aligned heads."""
    width = at_14_gb * (size / 14) ** 0.5
    unit = 128 if width >= 512 else _HEADS
    return max(1, round(width / unit)) * unit


def training_state(device: str, size: float) -> State:
    """At a size of 14, 1.2B parameters with AdamW in fp32: 14.5 GB in 764 tensors."""
    with torch.device(device):
        return with_adamw(Llama(21, _width(2048, size), torch.float32))


def lora_model(device: str, size: float) -> Llama:
    """At a size of 14, a frozen base of 13.7 GB in bf16, with fp32 adapters of rank 16 on its blocks' matrices."""
    width = _width(4096, size)
    rank = max(1, width // 256)
    with torch.device(device):
        model = Llama(32, width, torch.bfloat16).requires_grad_(False)
        for module in model.blocks.modules():
            if isinstance(module, nn.Linear):
                module.lora_a = nn.Parameter(torch.randn(rank, module.in_features))
                module.lora_b = nn.Parameter(torch.randn(module.out_features, rank))
    return model


def take_step(state: State) -> None:
    model = state["model"]
    device = model.head.weight.device
    on_gpu = device.type == "cuda"
    tokens = torch.randint(model.tokens.num_embeddings, (6, 1024) if on_gpu else (1, 8), device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        loss = model(tokens)
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
