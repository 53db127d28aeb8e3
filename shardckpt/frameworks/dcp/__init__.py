"""A saved tree as torch.distributed.checkpoint sees it, for its reader and for conversions."""
