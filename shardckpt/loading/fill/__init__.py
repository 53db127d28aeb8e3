"""How each kind of live value takes its saved one.

`target` walks the caller's own containers, which are changed in place, and hands each entry on: `modules` first, then
`optimizers`, which follow the modules' tensors, and last the objects with a state dict, such as schedulers. What those
are given is made anew, by `new_values`. Plain `data` takes the saved length and contents, and its tensors that overlap
go through `views`. `scales` and `state_dicts` find targets that would load without an error, and be wrong.

All of it only adds to a `LoadPlan`. The target changes when the plan's reads and steps are run.
"""
