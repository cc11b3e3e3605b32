"""Masks in NumPy: run-length encoding, polygons, pasting and warping. Nothing here imports torch."""
