"""From a run to live objects: choose a checkpoint, plan its reads, read, and restore."""
