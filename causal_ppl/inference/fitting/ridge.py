"""Ridge regression on dense columns and on levels, in time and memory linear in the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

MOST_STEPS = 300


def indicators(codes: np.ndarray, size: int, values: np.ndarray | float = 1.0) -> sparse.csr_array:
    """A column for each code. The one for 0, which means unknown, is empty."""
    entries = (codes > 0) * values, codes, np.arange(len(codes) + 1)
    return sparse.csr_array(entries, shape=(len(codes), size), dtype=float)


def likeliest_variance(variances: np.ndarray, scores: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Of these prior variances for independent weights, the one of highest marginal likelihood.

    `scores` (..., weights) and `masses` are the gradient and the curvature at zero.
    """
    growth = np.outer(variances, masses)
    gains = scores**2 @ (variances[:, None] / (1 + growth)).T - np.log1p(growth).sum(1)
    return variances[gains.argmax(-1)]


@dataclass(frozen=True)
class Ridge:
    """The system `Aᵀ diag(weight) A + diag(precision)`, for `A = [dense | *levels]`."""

    dense: np.ndarray
    levels: Sequence[sparse.csr_array]
    weight: np.ndarray
    precision: np.ndarray

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        sizes = [part.shape[1] for part in (self.dense, *self.levels)]
        return np.split(vector, np.cumsum(sizes)[:-1])

    @cached_property
    def _stacked(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        """All levels in one matrix, and its transpose."""
        empty = sparse.csr_array((len(self.dense), 0))
        matrix = sparse.hstack([empty, *self.levels], format="csr")
        return matrix, matrix.T

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        width = self.dense.shape[1]
        return self.dense @ coefficients[:width] + self._stacked[0] @ coefficients[width:]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """`Aᵀ values`."""
        return np.concatenate([values @ self.dense, self._stacked[1] @ values])

    @cached_property
    def dense_factor(self) -> tuple[np.ndarray, bool]:
        rooted = self.dense * np.sqrt(self.weight)[:, None]
        gram = rooted.T @ rooted
        ridge = self.split(self.precision)[0] + 1e-12 * gram.diagonal()
        return linalg.cho_factor(gram + np.diag(ridge))

    def solve(self, target: np.ndarray, tolerance: float = 1e-8) -> np.ndarray:
        """By conjugate gradients, preconditioned by each block's own solution."""
        width = self.dense.shape[1]
        if not self.levels:
            return linalg.cho_solve(self.dense_factor, target)
        masses = self._stacked[1].power(2) @ self.weight + self.precision[width:]

        def system(vector: np.ndarray) -> np.ndarray:
            return self.sums(self.weight * self.times(vector)) + self.precision * vector

        def blockwise(vector: np.ndarray) -> np.ndarray:
            first = linalg.cho_solve(self.dense_factor, vector[:width])
            return np.concatenate([first, vector[width:] / masses])

        # The residual is judged in each column's own units, since the columns' scales differ.
        own = np.einsum("n,nk,nk->k", self.weight, self.dense, self.dense) + self.precision[:width]
        scale = np.concatenate([own, masses]) ** -0.5
        shape = len(target), len(target)
        matrix = LinearOperator(shape, lambda v: scale * system(scale * v), dtype=float)
        inverse = LinearOperator(shape, lambda v: blockwise(v / scale) / scale, dtype=float)
        return scale * cg(matrix, scale * target, rtol=tolerance, maxiter=MOST_STEPS, M=inverse)[0]
