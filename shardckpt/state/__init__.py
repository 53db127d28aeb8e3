"""Turns live objects into a tree of boxes, and back."""
