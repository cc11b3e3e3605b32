"""Box arithmetic in NumPy, for stitching tiles and for scoring. The model has its own, in `ops`."""
