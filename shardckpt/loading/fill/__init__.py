"""How each kind of live value takes its saved one.

`target` has the destinations for the caller's own containers, which are changed in place. It hands on `modules` and
`optimizers`. What an object is given through load_state_dict is made anew, by `new_values`.
"""
