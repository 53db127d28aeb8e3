"""What planning a load collects. It changes nothing.

`reads` are data: a saved tensor, a box of it, and where that goes. `tensors` plans those that fill live tensors.
`findings` has every mismatch. Steps run once all reads have matched their digests.
"""
