"""The one walk that pairs a saved tree with live values.

`walk` descends into dicts, sequences and records alike, and asks a `Destination` about each pair. `reviving` gives a
saved object the type of the live one in its place. Nothing is imported, and no saved name is run.
"""
