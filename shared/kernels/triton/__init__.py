"""Triton's kernels for a GPU. Each takes and gives what its namesake in `reference` does."""
