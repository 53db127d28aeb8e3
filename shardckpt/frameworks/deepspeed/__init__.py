"""DeepSpeed's engine and ZeRO's partitions.

`framework` is what the core sees. An `engine` becomes a model, an optimizer with `masters`, a scheduler and its own
`engine_state`. ZeRO-3's `parameters` are empty between steps, so a save and a load go straight to their partitions,
which may be in `nvme` files. `zenflow` has what differs under ZenFlow.

Under tensor, pipeline or expert parallelism a rank has a `model_part`, which `parallel` finds, with the help of
DeepSpeed's `affine` maps. An `arrangement` shows it under the names and shapes of the whole model while `saving_parts`
captures or `loading_parts` plans. What belongs to only one part gets one of the `part_names`.

A feature whose state could be left out is refused, and so is a version that lacks an attribute (`versions`).
"""
