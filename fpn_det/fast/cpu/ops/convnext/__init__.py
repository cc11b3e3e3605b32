"""The kernels of ConvNeXt's block, but for its products. Channels come last, and their number divides by MULTIPLE."""
