"""What a conversion can change between reading and writing.

| Edit | Files |
|---|---|
| Finding the model | `weights`, `recorded_models`, and `model_parts` for the slices of a DeepSpeed engine |
| --dtype | `casting` |
| --merge-lora | `lora` has the steps, `lora_base` fits the base model, and `lora_merge` does the sums |
| --to hf | `pretrained` has the steps: `model_search`, `model_checks`, and `model_config` |
| average | `mean`, and `lora_mean` for adapters |

An edit changes the Source and no file. A new tensor is computed only as it is read, and tied tensors stay one object
unless the edit is to untie them. What an edit drops unasked, it adds to the source's `left_out`.
"""
