"""DTensor, which FSDP2 and tensor parallelism are built on."""
