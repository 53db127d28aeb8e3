"""Thin adapters for trainers. Each module imports its own library."""
