"""TorchAO's tensor subclasses.

`float8` finds the plain weight inside the wrapper that FSDP2 gathers as float8, and the scale that a load outdates.
`low_bit` reshards the quantized state of its optimizers. It moves codes and scales as they are where a rank's part is
whole blocks, and otherwise gives float32, so no value is ever rounded a second time.
"""
