"""GPT-2's shapes with AdamW: 1.49 GB in fp32. The values are random, so nothing is downloaded."""

from typing import Any

import torch
from torch import nn

State = dict[str, Any]


class Gpt2(nn.Module):
    def __init__(self, layers: int = 12) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True, norm_first=True) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(768)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden)
        return self.norm(hidden).float().abs().mean()


def training_state(device: str = "cpu", layers: int = 12) -> State:
    with torch.device(device):
        model = Gpt2(layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        moments = {name: torch.rand_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.ones((), device=device), **moments}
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
