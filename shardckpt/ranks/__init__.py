"""How the ranks of one call talk to each other.

They form a `team`, whose one operation is an exchange of `messages`: each rank reports, the first decides, and all get
its answer. One process is a team of one. A larger one (`store_team`) talks through the job's store, on a connection of
our own (`clients`). `turns` is a lock there, for calls that not every rank makes.

Bulk bytes go over gloo pairs of our own: round a `ring`, or between any two `peers` on a `link`. Nothing here uses the
job's collectives, so it works under any backend and from any thread.
"""
