"""A quantized layer's codes mean nothing without its scales, so a load takes both or neither."""

from collections.abc import Mapping
from typing import Any

from shardckpt.format.values import Path
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.quantized import dtype_name, scales_by_codes
from shardckpt.text import shown


def check_scales(plan: LoadPlan, live: Mapping[Any, Any], saved: Mapping[Any, Any], path: Path) -> None:
    """Where the target loads every saved name and no other, there is nothing to find."""
    if live.keys() == saved.keys() and not plan.options.skip:
        return

    def is_loaded(name: str) -> bool:
        return name in live and name in saved and not plan.findings.is_skipped((*path, name))

    saved_codes = scales_by_codes(saved)
    for name, scales in saved_codes.items():
        if is_loaded(name) and not any(map(is_loaded, scales)):
            plan.findings.problems.append(
                f"{shown((*path, name))}: quantized codes, which mean nothing without {shown((*path, scales[0]))}. "
                "Load them into a model that is quantized alike"
            )
    for name in scales_by_codes(live):
        if is_loaded(name) and dtype_name(saved[name]) != dtype_name(live[name]) and name not in saved_codes:
            plan.findings.problems.append(
                f"{shown((*path, name))}: quantized codes in the target, and plain values in the checkpoint. Load "
                "them before you quantize the model"
            )
