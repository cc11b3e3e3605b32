"""The GPU's kernels, one file for each operation."""
