"""Element types, by their torch names."""

from typing import NamedTuple


class Dtype(NamedTuple):
    itemsize: int
    safetensors: str | None  # None where safetensors 0.4 has no such type


DTYPES = {
    "bool": Dtype(1, "BOOL"),
    "bcomplex32": Dtype(4, None),
    "complex32": Dtype(4, None),
    "complex64": Dtype(8, None),
    "complex128": Dtype(16, None),
    "bfloat16": Dtype(2, "BF16"),
    "float16": Dtype(2, "F16"),
    "float32": Dtype(4, "F32"),
    "float64": Dtype(8, "F64"),
    "float8_e4m3fn": Dtype(1, "F8_E4M3"),
    "float8_e5m2": Dtype(1, "F8_E5M2"),
    "float8_e4m3fnuz": Dtype(1, None),
    "float8_e5m2fnuz": Dtype(1, None),
    "float8_e8m0fnu": Dtype(1, None),
    "float4_e2m1fn_x2": Dtype(1, None),
    **{f"int{bits}": Dtype(bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": Dtype(bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in DTYPES.items()}
