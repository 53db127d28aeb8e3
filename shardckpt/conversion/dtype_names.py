"""What foreign formats call each dtype. Their safetensors files may use newer codes than our shards do."""

from shardckpt.format.shard import SHARD_STYLE

_NEWER_CODES = {
    "float4_e2m1fn_x2": "F4",
    "complex64": "C64",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
SAFETENSORS_CODES = {**SHARD_STYLE.codes, **_NEWER_CODES}
PAIRED = "float4_e2m1fn_x2"  # torch counts its bytes along the last axis, and safetensors the two values in each
STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
