"""Every file operation, behind one small `interface`.

Callers hold a `location`, which retries what tends to pass. `local` serves mounts, `buckets` the three clouds, and
`fsspec_store` any other URL. Each fails with an OSError, which `explain` turns into advice.
"""
