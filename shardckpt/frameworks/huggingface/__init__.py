"""transformers and PEFT: what a save records of their models, and the names that weights have in files.

`framework` is what the core sees. A save records each model's configs as `details`, so that an export needs no live
object. transformers renames, fuses and splits weights between files and memory, and we keep no table of that:

1. `pretrained` builds the config's model on the meta device, as a `Blueprint`, within `build_limits`.
2. That asks the library for its conversions, through `pretrained_v5` or `pretrained_v4`.
3. `weights` tells which form saved weights are in, and `loading` hands a live model the form that it has.

Only classes that transformers ships are built, never code that a config names.
"""
