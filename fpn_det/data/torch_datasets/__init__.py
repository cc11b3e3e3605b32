"""Torch-style data sets, whose items are (image, target), given from Python in place of `data.root`."""
