"""One module for each format that can be read. `detect` picks among them by content, and each gives a Source.

`single_file` judges a lone file, which goes to `pt` or `safetensors`. A pickle is never run: `pickle_graph` parses it,
and `pickle_values` rebuilds the known types of data. The readers of folders (`huggingface`, `peft`, `dcp`, `zero`,
`rank_files`, `accelerate`) build on those, and `companions` adds the files beside the weights. `checkpoint` reads our
own format.

A reader leaves the weights in their files, and does not check them: `damage` does, before any is written. What it finds
in a folder and does not read, it lists in the source's `left_out`.
"""
