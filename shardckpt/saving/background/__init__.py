"""Saving beside training.

`start` copies the state and hands the transaction to a thread. `stages` holds training back until what it would change
has been read. `pending` keeps a process to one save or load at a time.
"""
