"""The fast subclass of each module of the plain model. They call the kernels of either device."""
