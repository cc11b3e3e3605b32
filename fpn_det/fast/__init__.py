"""Faster kernels for the same maths, swapped into a plain model from outside."""
