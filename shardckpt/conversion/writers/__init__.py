"""One module for each format that can be written. Each streams its tensors in slabs, and holds no model in memory.

`run` commits a checkpoint as a save does. The others only describe their files, each as an `Output`: `pt` and
`safetensors` a single one, and `huggingface`, `peft`, `trainer` and `dcp` a folder. `output` then writes those and puts
them in place, with the file last that a loader needs to see any of the others.
"""
