"""TorchAO: its `float8` weights, and the state of its `low_bit` optimizers."""
