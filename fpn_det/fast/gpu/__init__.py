"""GPU kernels, written in Triton. None makes the host wait, and none adds floats in an order that can change."""
