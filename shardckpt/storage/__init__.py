"""Every file operation, behind one small `interface`.

Callers hold a `location`, which retries what tends to pass. `local` serves mounts, with the calls in `linux`. For a
URL, `urls` picks `buckets`, which serves the three `clouds` (`s3`, `gcs`, `azure`), or `fsspec_store` for any other.
`node_local` says what the machines' own disks must provide beyond that, and `nodes` provides it.

A file is created and never written over. Its data is durable when `write` returns, and its name after `sync`. Each
storage fails with an OSError that quotes no secret, which `explain` turns into advice.
"""
