"""GPT-2's shapes with AdamW: 1.49 GB in fp32. The values are random, so nothing is downloaded."""

from typing import Any

import torch
from torch import nn

State = dict[str, Any]


def _width(layers: int, size: float) -> int:
    """The width, a multiple of the 12 heads, at which the model and AdamW's moments come closest to `size` GB."""

    def gigabytes(width: int) -> float:
        return 12 * ((50257 + 1024) * width + layers * (12 * width + 13) * width) / 1e9

    return min(range(12, 12_000, 12), key=lambda width: abs(gigabytes(width) - size))


class Gpt2(nn.Module):
    def __init__(self, layers: int = 12, size: float | None = None) -> None:
        super().__init__()
        width = 768 if size is None else _width(layers, size)
        self.tokens, self.positions = nn.Embedding(50257, width), nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden)
        return self.norm(hidden).float().abs().mean()


def training_state(device: str = "cpu", layers: int = 12, size: float | None = None) -> State:
    with torch.device(device):
        return with_adamw(Gpt2(layers, size))


def with_adamw(model: nn.Module) -> State:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        moments = {name: torch.rand_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.ones((), device=parameter.device), **moments}
    return {"model": model, "optimizer": optimizer}


def flat_tensors(state: State) -> dict[str, torch.Tensor]:
    """Views of all the state, for the tools that take only tensors."""
    tensors = {}
    for name, parameter in state["model"].named_parameters():
        tensors[name] = parameter.detach()
        tensors.update((f"{name}.{field}", value) for field, value in state["optimizer"].state[parameter].items())
    return tensors


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in flat_tensors(state).values())


def take_step(state: State) -> None:
    device = next(state["model"].parameters()).device
    state["model"](torch.randint(50257, (16, 512) if device.type == "cuda" else (1, 64), device=device)).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad(set_to_none=False)
