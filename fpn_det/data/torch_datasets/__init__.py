"""PyTorch data sets of (image, target) items, given from Python instead of `data.root`."""
