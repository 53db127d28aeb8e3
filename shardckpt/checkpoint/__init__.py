"""A committed checkpoint, open for reading."""
