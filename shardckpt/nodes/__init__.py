"""A run on each machine's own disk, with copies of every shard on other machines.

At the start of a call the ranks find out which of them see the same folder (`machines`), and what each folder has
(`census`). `spread` then shows all the folders as one storage, in which a file is there if any machine has it, and a
change goes to every machine. So claims, retention, pins and the choice of a checkpoint are those of any run. Each
machine does its share of that in `own_folder`.

Only shards go their own way. `places` sends each to its writer's machine and the next ones, and sees that all have
arrived before the manifest is written. `gathering` has the ranks copy a checkpoint into a shared folder.
"""
