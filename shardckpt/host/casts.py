"""Which values survive a change of dtype. Rounding from one float type to another counts as surviving."""

from functools import cache

import torch


@cache
def may_change_values(source: torch.dtype, to: torch.dtype) -> bool:
    if source in (to, torch.bool):
        return False
    if source.is_complex and not to.is_complex:
        return True
    if _has_fractions(source):
        return not _has_fractions(to) or torch.finfo(to).max < torch.finfo(source).max
    if to is torch.bool:
        return True
    have = torch.iinfo(source)
    if _has_fractions(to):
        return have.max > 2 / torch.finfo(to).eps
    return torch.iinfo(to).min > have.min or torch.iinfo(to).max < have.max


def first_change(values: torch.Tensor, to: torch.dtype) -> str | None:
    """Says what would become of one value that does not survive. None where all do."""
    if values.element_size() == 1 and values.is_floating_point():  # which has few kernels
        values = values.float()
    if _has_fractions(values.dtype) and _has_fractions(to) and to.is_complex >= values.is_complex():
        changed = _overflowing(torch.view_as_real(values) if values.is_complex() else values, to.to_real())
    else:
        changed = _not_exact(values, to)
    if not changed.numel():
        return None
    value = changed.reshape(-1)[:1]
    return f"{value.item():.9g} does not fit" if value.is_floating_point() else f"{value.item()} does not fit"


def _overflowing(values: torch.Tensor, to: torch.dtype) -> torch.Tensor:
    limits = torch.finfo(to)
    if not values.numel() or all(abs(extreme.item()) <= limits.max for extreme in values.aminmax()):
        return values.new_empty(0)
    large = values[values.isfinite() & (values.abs() > limits.max)]
    # Some dtypes saturate, and some have NaN in the place of Inf.
    error = (large.to(to).double() - large.double()).abs()
    return large[~(error <= limits.eps * limits.max)]


def _not_exact(values: torch.Tensor, to: torch.dtype) -> torch.Tensor:
    cast = (values.real if values.is_complex() else values).to(to)
    # The way back alone would miss a wrap from signed to unsigned, and doubles alone a large integer's last digits.
    wide = torch.complex128 if values.is_complex() or to.is_complex else torch.float64
    back = (cast.real if to.is_complex else cast).to(values.dtype)
    return values[(back != values) | (cast.to(wide) != values.to(wide))]


def _has_fractions(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
