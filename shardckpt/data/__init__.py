"""A data loader that resumes in the middle of an epoch, on any number of ranks."""
