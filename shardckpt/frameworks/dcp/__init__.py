"""A saved tree as torch.distributed.checkpoint (DCP) sees it, for its storage classes and for conversions.

`entries` flattens the tree into DCP's dotted names, and names an optimizer's parameters as DCP does, within their
model. `metadata` describes entries in DCP's own classes. Only it imports DCP, which takes long. Neither reads a tensor,
and what DCP has pickled stays opaque bytes.
"""
