"""The calls on a run: saving, loading, committing and retention."""
