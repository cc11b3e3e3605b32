"""Decode what OpenCV alone would misread: images with many bits or bands, TIFF, HEIF, and truncated JPEGs."""
