"""DeepSpeed's engine and ZeRO's partitions.

`framework` is what the core sees. An `engine` becomes a model, an optimizer with `masters`, a scheduler and its own
`engine_state`. Under tensor, pipeline or expert parallelism a rank has a `model_part`, which an `arrangement` shows
under the names and shapes of the whole model while a save captures or a load plans.
"""
