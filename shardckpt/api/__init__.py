"""The public calls. Each checks its arguments, and hands the work and the session to the layers below.

The `session` is all that a process keeps between calls. Every save goes through `saving`, whoever makes it.
"""
