"""CPU kernels, written in Python and compiled by Numba for the processor at hand. No C compiler is involved."""
