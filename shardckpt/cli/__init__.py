"""The `shardckpt` command.

`main` declares the commands, hands each to one call of the library, and turns errors into exit codes. `reports` words
the results for a person, and `inspect` describes a checkpoint's tree. `display` prints text, tables, JSON and the
progress bar, so that nothing from a file reaches the terminal as an escape.

Results go to stdout; warnings, errors and progress go to stderr. Importing torch takes seconds, so it is left to the
commands that read tensors or foreign files.
"""
