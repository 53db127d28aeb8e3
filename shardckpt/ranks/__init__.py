"""How the ranks of one call talk to each other.

They form a `team`, whose one operation is an exchange: each rank reports, the first decides, and all get its answer.
One process is a team of one. A larger team talks through the job's store, and uses no collective.
"""
