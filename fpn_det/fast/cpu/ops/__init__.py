"""The CPU's kernels, one file for each operation."""
