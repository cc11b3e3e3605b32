"""The matrices of Winograd's convolution F(m x m, 3 x 3). Nothing here imports torch."""

import numpy as np
from numpy.typing import NDArray

POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)  # a tile uses the first few, and infinity


def transforms(side: int) -> list[NDArray[np.float64]]:
    """Bᵀ, A and G, which take the input, the output's gradient and the filter to the points."""

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(POINTS[: side + 1], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(side + 2)).T
    return [np.where(abs(interpolation) < 1e-9, 0, interpolation), evaluation(side), evaluation(3)]
